"""What roles, modules and shapes add to a recording of a host-bound training step. Needs a GPU and transformers.

    python benchmarks/roles.py [--rounds 20] [--pairs 4]

Processes differ from each other by more than the cost that is sought, so there are several with roles and as many
without. They take turns, and each round compares the mean of one kind with the mean of the other.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from host_bound import llama_step

STEPS = 4  # in a turn
SETTINGS = {"with": {}, "without": {"ALLOTRACE_ROLES": "0", "ALLOTRACE_HOLDERS": "0"}}


def serve() -> None:
    """For each line on stdin, prints the seconds that a step takes."""
    import torch

    step = llama_step()
    for _ in sys.stdin:
        start = time.perf_counter()
        for _step in range(STEPS):
            step()
        torch.cuda.synchronize()
        print((time.perf_counter() - start) / STEPS, flush=True)
    os._exit(0)  # nobody wants these traces written


def take_turns(processes: list[Any]) -> list[float]:
    """The processes run at the same time."""
    for process in processes:
        print(file=process.stdin, flush=True)
    return [float(process.stdout.readline()) for process in processes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    kinds = list(SETTINGS) * options.pairs
    command = [sys.executable, os.path.abspath(__file__), "--serve"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = []
        for number, kind in enumerate(kinds):
            settings = os.environ | SETTINGS[kind] | {"ALLOTRACE": "1", "ALLOTRACE_OUT": f"{folder}/{number}.arrow"}
            processes.append(stack.enter_context(subprocess.Popen(command, env=settings, **pipes)))
        take_turns(processes)  # to warm up
        rounds = [[take_turns([process])[0] for process in processes] for _ in range(options.rounds)]
    for kind, seconds in zip(kinds, zip(*rounds, strict=True), strict=True):
        print(f"{kind:8} {statistics.median(seconds) * 1e3:6.2f} ms")
    ratios = [sum(seconds[0::2]) / sum(seconds[1::2]) for seconds in rounds]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    print(f"with roles: {middle:.3f}x  ({low:.3f} to {high:.3f})")
    return None


if __name__ == "__main__":
    main()
