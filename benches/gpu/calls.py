"""Time an empty array's life from Python, under usmpool and under the library's own allocator.

Each pairing runs in a process of its own, one after the other.
"""

import importlib
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

from allocators import print_table

SIZES = [1 << 10, 1 << 20, 1 << 28]
CALLS = 20_000


def measure(library: str, allocator: str) -> None:
    """Print the median nanoseconds to make and drop an array of each size."""
    if allocator == "usmpool":
        importlib.import_module(f"usmpool.{library}").install()
    module = importlib.import_module(library)
    empty: Callable[[int], object] = partial(module.empty, dtype=module.uint8)
    if library == "torch":
        empty = partial(empty, device=module.device("cuda"))  # type: ignore[call-arg]
    for size in SIZES:
        seconds = median(timeit.repeat(partial(empty, size), number=CALLS, repeat=7))
        print(seconds / CALLS * 1e9)


def main() -> None:
    """Run the benchmark."""
    rows = []
    for library in ["torch", "cupy"]:
        own, ours = (
            [
                float(line)
                for line in subprocess.check_output([sys.executable, __file__, library, allocator])
                .decode()
                .split()
            ]
            for allocator in ["own", "usmpool"]
        )
        for size, theirs, mine in zip(SIZES, own, ours, strict=True):
            rows.append(
                [library, f"{size:,}", f"{theirs:,.0f}", f"{mine:,.0f}", f"{theirs / mine:.2f}"]
            )
    header = ["Library", "Bytes", "Its own, ns", "usmpool, ns", "Times faster"]
    print_table("Making and dropping an empty array", header, rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(*sys.argv[1:])
    else:
        main()
