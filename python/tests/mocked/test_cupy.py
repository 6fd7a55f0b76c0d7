import cupy
import pytest
import usmpool.cupy

MIB = 2**20


@pytest.fixture(autouse=True)
def pool():
    usmpool.cupy.install("provider=sim-virtual; limit=1G")
    cupy.state.device += 1
    cupy.state.stream = cupy.Stream(0)
    return usmpool.cupy.pool()


def test_memory_is_freed_with_its_last_reference(pool):
    memory = cupy.alloc(64 * MIB)
    address = memory.ptr
    assert usmpool.ctl(f"pool.cupy{cupy.state.device}.stats.in_use") == 64 * MIB
    del memory
    assert pool.ctl("stats.in_use") == 0
    assert cupy.alloc(64 * MIB).ptr == address


def test_a_new_stream_with_an_old_handle_is_another_stream(recorded_streams):
    cupy.state.stream = cupy.Stream(0x10)
    old = cupy.alloc(MIB)
    cupy.streams_destroyed.value += 1
    new = cupy.alloc(MIB)
    del old, new
    first, second, *frees = recorded_streams()
    assert first != second and frees == [first, second]


def test_zero_bytes_take_no_memory(pool):
    assert cupy.alloc(0).ptr == 0
    assert pool.ctl("stats.held") == 0


def test_a_refusal_is_cupys_own_exception():
    kept = cupy.alloc(768 * MIB)
    with pytest.raises(cupy.OutOfMemoryError) as caught:
        cupy.alloc(768 * MIB)
    assert caught.value.__cause__.status == usmpool.Status.OVER_LIMIT
    del kept
    assert cupy.alloc(768 * MIB).ptr


def test_a_graph_keeps_its_blocks_until_they_are_released(pool):
    cupy.state.stream = cupy.Stream(0x10, capturing=True)
    captured = cupy.alloc(64 * MIB).ptr
    with pytest.raises(usmpool.Error, match="being captured"):
        usmpool.cupy.release_graphs()
    cupy.state.stream.capturing = False
    assert cupy.alloc(64 * MIB).ptr != captured
    usmpool.cupy.release_graphs()
    pool.ctl_run("trim")
    assert pool.ctl("stats.held") == 0


def test_settings_cannot_change_once_in_use():
    with pytest.raises(usmpool.Error, match="already in use"):
        usmpool.cupy.install("limit=2G")


def test_arrays_may_outlive_the_interpreter(run_fresh):
    use = "usmpool.cupy.install('provider=sim'); cupy.kept = cupy.alloc(512)"
    result = run_fresh(f"import cupy, usmpool.cupy; {use}")
    assert (result.returncode, result.stderr) == (0, "")
