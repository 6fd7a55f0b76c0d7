import cupy
import pytest
import usmpool.cupy

COUNT = 2**24


def test_arrays_come_from_the_pool():
    before = usmpool.cupy.pool().ctl("stats.in_use")
    array = cupy.arange(COUNT, dtype=cupy.int64)
    assert usmpool.ctl("pool.cupy0.stats.in_use") == before + 8 * COUNT
    assert cupy.sort(array[::-1]).sum() == COUNT * (COUNT - 1) // 2
    assert cupy.empty(0).size == cupy.get_default_memory_pool().total_bytes() == 0


def test_streams_come_and_go():
    results = []
    for value in range(200):
        with cupy.cuda.Stream(non_blocking=True):
            results.append((cupy.full(COUNT, value, dtype=cupy.int64) * 2 + 1).sum())
    cupy.cuda.Device().synchronize()
    assert [int(each) for each in results] == [COUNT * (2 * value + 1) for value in range(200)]


def test_a_refusal_is_caught():
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2**45, dtype=cupy.uint8)
    assert cupy.ones(4).sum() == 4


def test_a_graph_keeps_its_memory():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(COUNT)
        expected = (source + 1) * 3
        stream.begin_capture()
        result = (source + 1) * 3
        graph = stream.end_capture()
        bystanders = [cupy.full(COUNT, 9.0) for _ in range(4)]
        usmpool.cupy.pool().ctl_run("trim")
        graph.launch(stream)
        assert (result == expected).all() and all((each == 9).all() for each in bystanders)
    usmpool.cupy.release_graphs()
