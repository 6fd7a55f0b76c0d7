from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import usmpool.torch

MIB = 2**20
SIZES = pytest.mark.parametrize("size", [512, 64 * MIB])


@pytest.fixture(autouse=True)
def pool():
    usmpool.torch.install("provider=sim-virtual")
    torch.device.value += 1
    return usmpool.torch.pool()


def held_after_emptying(pool):
    torch.empty_cache()
    return pool.ctl("stats.held")


@SIZES
@pytest.mark.parametrize("stream", [None, 0x20, 0x1000], ids=["default", "side", "external"])
def test_a_stream_reuses_its_blocks(pool, size, stream):
    with torch.stream(stream):
        block = torch.allocate(size)
        assert pool.ctl("stats.in_use") == size
        torch.free(block)
        assert torch.allocate(size) == block
    torch.free(block)
    assert held_after_emptying(pool) == 0


def test_a_new_external_stream_with_an_old_handle_is_another_stream(recorded_streams):
    with torch.stream(0x1000):
        old = torch.allocate(MIB)
        torch.streams_destroyed.value += 1
        new = torch.allocate(MIB)
    torch.free(old)
    torch.free(new)
    first, second, *frees = recorded_streams()
    assert first != second and frees == [first, second]


def test_record_stream_reaches_the_pool(recorded_streams):
    block = torch.allocate(MIB)
    torch.record_stream(block, 0x20)
    with torch.stream(0x20):
        torch.allocate(MIB)
        torch.free(block)
    default, user, side, freed_on = recorded_streams()
    assert default == freed_on != user == side


def test_zero_bytes_take_no_memory(pool):
    assert torch.allocate(0) is None
    torch.record_stream(None, 0x20)
    torch.free(None)
    assert pool.ctl("stats.held") == 0


def test_each_device_has_a_named_pool(pool):
    first, block = torch.device.value, torch.allocate(4 * MIB)
    torch.device.value += 1
    torch.allocate(8 * MIB)
    assert usmpool.ctl(f"pool.torch{first}.stats.in_use") == 4 * MIB
    torch.record_stream(block, 0x20)
    torch.free(block)
    assert usmpool.torch.pool(first).ctl("stats.in_use") == 0
    assert usmpool.torch.pool().ctl("stats.in_use") == 8 * MIB


def test_devices_that_are_not_peers_use_plain_allocations(pool):
    assert pool.ctl("params.virtual_memory") is False


@pytest.mark.parametrize("size", [50 * 2**30, 2**62])
def test_a_refusal_is_pytorchs_own_exception(size):
    block = torch.allocate(50 * 2**30)
    with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory. usmpool: .+"):
        torch.allocate(size)
    assert torch.live_errors.value == 0
    torch.free(block)
    assert torch.allocate(50 * 2**30)


def test_the_memory_fraction_is_a_limit(pool):
    torch.set_memory_fraction(0.25)
    assert pool.ctl("limit") == 20 * 2**30
    with pytest.raises(torch.OutOfMemoryError):
        torch.allocate(21 * 2**30)
    torch.set_memory_fraction(1.0)
    assert torch.allocate(21 * 2**30)


def test_memory_from_elsewhere_may_be_recorded(pool):
    torch.record_stream(0xDEAD000, 0x20)
    assert pool.ctl("stats.live_blocks") == 0


@SIZES
@pytest.mark.parametrize("freed", ["during", "after"])
def test_a_graph_keeps_its_blocks_until_it_is_destroyed(pool, size, freed):
    with torch.graph(1):
        block = torch.allocate(size)
        if freed == "during":
            torch.free(block)
    if freed == "after":
        torch.free(block)
    assert held_after_emptying(pool) >= size
    with torch.stream(0x10):
        others = [torch.allocate(size) for _ in range(8)]
    assert block not in others
    for other in others:
        torch.free(other)
    torch.destroy_graph(1)
    assert held_after_emptying(pool) == 0


def test_only_streams_that_join_a_capture_belong_to_it(pool):
    with torch.graph(1):
        torch.join_capture(0x20)
        with torch.stream(0x20):
            joined = torch.allocate(64 * MIB)
        with torch.stream(0x30):
            outside = torch.allocate(1024 * MIB)
        torch.empty_cache()
    torch.free(joined)
    torch.free(outside)
    assert 64 * MIB <= held_after_emptying(pool) < 1024 * MIB


@SIZES
def test_graphs_that_share_a_pool_share_blocks_until_the_last_goes(pool, size):
    blocks = []
    for graph_pool in (1, 1, 2):
        with torch.graph(graph_pool):
            blocks.append(torch.allocate(size))
            torch.free(blocks[-1])
    assert blocks[0] == blocks[1] != blocks[2]
    torch.destroy_graph(2)
    torch.destroy_graph(1)
    assert held_after_emptying(pool) >= size
    torch.destroy_graph(1)
    assert held_after_emptying(pool) == 0


def test_a_block_outlives_its_graph(pool):
    with torch.graph(1):
        output = torch.allocate(64 * MIB)
    torch.destroy_graph(1)
    assert pool.ctl("stats.in_use") == 64 * MIB
    torch.free(output)
    assert held_after_emptying(pool) == 0


def test_a_graph_destroyed_during_another_capture_is_released_after_it(pool):
    with torch.graph(1):
        torch.free(torch.allocate(64 * MIB))
    with torch.graph(2):
        torch.destroy_graph(1)
        assert pool.ctl("stats.pending") >= 64 * MIB
    assert held_after_emptying(pool) == 0


def test_a_failed_capture_does_not_keep_later_memory(pool):
    with torch.graph(1, fails=True):
        pass
    with torch.stream(0x10):
        torch.free(torch.allocate(64 * MIB))
    assert held_after_emptying(pool) == 0
    with torch.graph(1):
        torch.free(torch.allocate(64 * MIB))
    assert held_after_emptying(pool) >= 64 * MIB


def test_threads_allocate_at_once(pool):
    def churn(size):
        for _ in range(200):
            assert torch.allocate(size)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, [512, 4096, MIB, 8 * MIB]))
    assert pool.ctl("stats.live_blocks") == 800


def test_installing_again_needs_the_same_settings():
    with pytest.raises(usmpool.Error, match="already installed"):
        usmpool.torch.install("limit=1G")


def test_an_unknown_device_is_refused():
    with pytest.raises(usmpool.Error, match="no CUDA device -1"):
        usmpool.torch.pool(-1)


def test_installing_late_is_refused(run_fresh):
    late = "torch.cuda.is_initialized = lambda: True; usmpool.torch.install()"
    assert "install() earlier" in run_fresh(f"import torch, usmpool.torch; {late}").stderr


def test_a_wrong_setting_is_named(run_fresh):
    use = "usmpool.torch.install('provider=sim; limt=1G'); torch.allocate(1)"
    error = run_fresh(f"import torch, usmpool.torch; {use}").stderr
    assert "RuntimeError" in error and "did you mean" in error


def test_blocks_may_be_freed_at_exit(run_fresh):
    result = run_fresh("""
import atexit, torch, usmpool.torch
atexit.register(lambda: (torch.free(block), print(usmpool.ctl("pool.torch0.stats.in_use"))))
usmpool.torch.install("provider=sim")
block, leaked = torch.allocate(512), torch.allocate(1024)
""")
    assert (result.returncode, result.stdout, result.stderr) == (0, "1024\n", "")
