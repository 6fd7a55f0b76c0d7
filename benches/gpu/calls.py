"""Time an empty array's life from Python, under usmpool and under the library's own allocator.

Each runs in its own process. They take turns, so that drift in the machine's speed falls on both.
"""

import argparse
import contextlib
import importlib
import itertools
import timeit
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache, partial
from statistics import median
from typing import Any

from allocators import print_table

LIBRARIES = ["torch", "cupy"]
SIZES = [1 << 10, 1 << 20, 1 << 28]
CALLS = 3_000
ROUNDS = 29


def install(library: str) -> None:
    """Make usmpool this process's allocator."""
    importlib.import_module(f"usmpool.{library}").install()


@cache
def side_stream(library: str) -> Any:
    """Return a context in which this process's one other stream is current."""
    cuda = importlib.import_module(library).cuda
    return cuda.stream(cuda.Stream()) if library == "torch" else cuda.Stream()


def measure(library: str, stream: str, size: int) -> float:
    """Return the nanoseconds to make and drop an array."""
    module = importlib.import_module(library)
    empty = partial(module.empty, size, dtype=module.uint8)
    if library == "torch":
        empty = partial(empty, device=module.device("cuda"))
    with contextlib.nullcontext() if stream == "default" else side_stream(library):
        return timeit.timeit(empty, number=CALLS) / CALLS * 1e9


def compare(library: str) -> list[list[str]]:
    """Return a row of medians for each stream and size."""
    rows = []
    with (
        ProcessPoolExecutor(1) as own,
        ProcessPoolExecutor(1, initializer=install, initargs=(library,)) as ours,
    ):
        # The first call loads the library and starts the driver, so both make it at once.
        wait([each.submit(measure, library, "default", 1) for each in (own, ours)])
        for stream, size in itertools.product(["default", "other"], SIZES):
            rounds = [
                [each.submit(measure, library, stream, size).result() for each in (own, ours)]
                for _ in range(ROUNDS)
            ]
            times = [f"{median(column):,.0f}" for column in zip(*rounds, strict=True)]
            ratio = median(theirs / mine for theirs, mine in rounds)
            rows.append([library, stream, f"{size:,}", *times, f"{ratio:.2f}"])
    return rows


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", action="append", choices=LIBRARIES, help="default: both")
    for library in parser.parse_args().library or LIBRARIES:
        header = ["Library", "Stream", "Bytes", "Its own, ns", "usmpool, ns", "Times faster"]
        print_table("Making and dropping an empty array", header, compare(library))


if __name__ == "__main__":
    main()
