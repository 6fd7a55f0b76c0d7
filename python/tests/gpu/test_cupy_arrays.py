import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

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


def test_a_graph_keeps_an_older_array_that_is_dropped_in_its_capture():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, result = cupy.ones(COUNT), cupy.zeros(COUNT)
        cupy.add(source, 0, out=result)
        stream.begin_capture()
        cupy.add(source, 1, out=result)
        del source
        graph = stream.end_capture()
        bystanders = [cupy.full(COUNT, 9.0) for _ in range(4)]
        graph.launch(stream)
        assert (result == 2).all() and (bystanders[0] == 9).all()
    usmpool.cupy.release_graphs()


def test_a_wait_for_the_device_lets_host_functions_run():
    called = []
    cupy.empty(COUNT)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.launch_host_func(lambda _: called.append(time.sleep(0.2)), None)
    usmpool.cupy.release_graphs()
    assert called


def test_threads_work_on_streams_of_their_own():
    def work(stream):
        with stream:
            sums = [cupy.full(2**20, value, dtype=cupy.int64).sum() for value in range(100)]
            return [int(each) for each in sums]

    streams = [cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, streams + 2 * [cupy.cuda.Stream.ptds]))
    assert results == 4 * [[value * 2**20 for value in range(100)]]


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_the_process_ends_cleanly(per_thread):
    source = """
import cupy, usmpool.cupy
usmpool.cupy.install()
cupy.kept = kept = cupy.asarray([1, 2, 3])
assert kept.get().tolist() == [1, 2, 3]
"""
    environment = {**os.environ, "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread}
    result = subprocess.run(
        [sys.executable, "-Wignore", "-c", source],
        env=environment,
        check=False,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
