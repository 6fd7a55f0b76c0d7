"""Run real PyTorch jobs under usmpool and both modes of PyTorch's allocator, and compare them.

Each runs in its own process. They take turns on the GPU, a round of steps at a time, so that drift
in the machine's speed falls on all alike. The exit status says whether the results agree.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from allocators import environment, print_table

JOBS = ["variable-length-training", "generation", "side-streams"]
ALLOCATORS = ["torch", "torch-expandable", "usmpool"]
STEPS_PER_ROUND = 5


class Worker:
    """A process that runs one job under one allocator."""

    def __init__(self, job: str, allocator: str) -> None:
        self.name = f"{job} under {allocator}"
        self.allocator = allocator
        self.results: list[object] = []
        self.step_seconds: list[float] = []
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("worker.py")), job, allocator],
            env={**environment(allocator), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, command: str) -> None:
        """Start a command."""
        print(command, file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        """Wait for the answer to a command."""
        line = self.process.stdout and self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} stopped with status {self.process.wait()}")
        return json.loads(line)

    def ask(self, command: str) -> Any:
        """Run a command."""
        self.send(command)
        return self.receive()

    def run_round(self) -> None:
        """Run and time one round."""
        answer = self.ask(f"steps {STEPS_PER_ROUND}")
        self.results += answer["results"]
        self.step_seconds.append(answer["seconds"] / STEPS_PER_ROUND)


def compare(job: str, workers: list[Worker], rounds: int) -> bool:
    """Print one job's table. The first worker is the reference."""
    for turn in range(rounds):
        first = turn % len(workers)
        for worker in workers[first:] + workers[:first]:
            worker.run_round()
    reference = workers[0]
    peaks = [worker.ask("peaks") for worker in workers]
    rows, passed = [], True
    for worker, (live, held) in zip(workers, peaks, strict=True):
        caught = worker.ask("fill")
        worker.results += worker.ask("steps 1")["results"]
        worker.ask("empty-cache")
        same = worker.results == reference.results
        passed &= caught and same
        pairs = zip(worker.step_seconds, reference.step_seconds, strict=True)
        rows.append(
            [
                worker.allocator,
                f"{live / 2**20:,.0f}",
                f"{held / 2**20:,.0f}",
                f"{1000 * sum(worker.step_seconds) / rounds:.2f}",
                f"{median(own / theirs for own, theirs in pairs):.3f}",
                "caught" if caught else "NOT CAUGHT",
                "the same" if same else "DIFFERENT",
            ]
        )
    header = ["Allocator", "Peak live, MiB", "Peak held, MiB", "Mean step, ms"]
    header += [f"Round time / {reference.allocator}'s, median", "Out of memory", "Results"]
    print_table(f"{job}, {rounds * STEPS_PER_ROUND} steps", header, rows)
    for worker in workers:
        worker.process.communicate()
        passed &= worker.process.returncode == 0
    return passed


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=JOBS, help="default: all")
    parser.add_argument("--allocator", action="append", choices=ALLOCATORS, help="default: all")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    workers = {
        job: [Worker(job, allocator) for allocator in options.allocator or ALLOCATORS]
        for job in options.job or JOBS
    }
    # The first step builds the model and loads kernels. It is not timed, so all take it at once.
    everyone = [worker for group in workers.values() for worker in group]
    for worker in everyone:
        worker.send("steps 1")
    for worker in everyone:
        worker.results += worker.receive()["results"]
        worker.ask("empty-cache")
    passed = [compare(job, group, options.rounds) for job, group in workers.items()]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
