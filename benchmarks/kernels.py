"""What kernels mode costs, within its budget and with every launch watched, beside compute-sanitizer.

Needs a GPU, PyTorch and transformers, and for the empty callback the CUDA toolkit.

    python benchmarks/kernels.py [--seconds 2] [--tools budget all ...]

Each tool gets a process of its own, and they take turns. A step ends with a sync, so that each can be timed. The table
gives the mean step and the one that 99% of steps beat, both against the mean step with no tool.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from host_bound import llama_step
from recording import answer, training_step

TOOLS: dict[str, dict[str, str]] = {
    "none": {},
    "budget": {"ALLOTRACE": "kernels"},
    "all": {"ALLOTRACE": "kernels", "ALLOTRACE_KERNELS": "all"},
    "empty callback": {},
    "compute-sanitizer": {},
}
WORKLOADS: dict[str, Callable[[], Callable[[], object]]] = {"training step": training_step, "llama step": llama_step}
BUDGET_SECONDS = 7  # by when the budget applies


@cache
def patch_with_nothing() -> bytes:
    """Through the Sanitizer API that kernels mode would use, before CUDA starts. The cache keeps the patches alive."""
    from allotrace.hooks import sanitizer

    ctypes.CDLL(library := sanitizer.settings()[sanitizer.LIBRARY])
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "compute-sanitizer", "include")
    nvcc = ["nvcc", f"-I{headers}", "-arch=native", Path(__file__).with_name("empty_patch.cpp")]
    subprocess.run(
        [*nvcc, "-DPATCHES", "-x=cu", "--fatbin", "--compile-as-tools-patch", "-o", "empty.fatbin"], check=True
    )
    subprocess.run(
        [*nvcc, "-shared", "-Xcompiler=-fPIC", "-cudart=none", f"-Xlinker={library}", "-o", "empty.so"], check=True
    )
    ctypes.CDLL("./empty.so").subscribe(patches := Path("empty.fatbin").read_bytes())
    return patches


def time_steps(step: Callable[[], object], seconds: float) -> list[float]:
    import torch

    times = [time.perf_counter()]
    while len(times) < 3 or times[-1] - times[0] < seconds:
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter())
    return [later - earlier for earlier, later in pairwise(times)]


def serve(tool: str, seconds: float) -> None:
    """For each workload named on stdin, prints the seconds of each step."""
    if tool == "empty callback":
        patch_with_nothing()
    steps = {name: make() for name, make in WORKLOADS.items()}
    for step in steps.values():
        time_steps(step, BUDGET_SECONDS / len(steps) if tool == "budget" else 0)
    print("@ready", flush=True)
    for line in sys.stdin:
        print("@", *time_steps(steps[line.strip()], seconds), flush=True)
    os._exit(0)  # nobody wants these traces written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2, help="for each tool and workload")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        processes = {}
        for tool in dict.fromkeys(["none", *options.tools]):
            command = [sys.executable, os.path.abspath(__file__), "--seconds", str(options.seconds), "--serve", tool]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | TOOLS[tool] | {"ALLOTRACE_OUT": os.path.join(scratch, f"{tool}.arrow")}
            processes[tool] = subprocess.Popen(
                [tool] * (tool == "compute-sanitizer") + command, cwd=scratch, env=environment, **pipes
            )
        ready = {tool: process for tool, process in processes.items() if answer(process)}
        for workload in WORKLOADS:
            plain = 0.0
            for tool, process in ready.items():
                print(workload, file=process.stdin, flush=True)
                times = sorted(map(float, answer(process).split() or ["nan"]))
                mean, slow = statistics.mean(times), times[len(times) * 99 // 100]
                plain = plain or mean
                figures = f"{mean * 1e3:9.1f} ms {mean / plain:6.2f}x, 99% within {slow / plain:6.2f}x"
                print(f"{workload:14} {tool:18} {figures} ({len(times)} steps)", flush=True)
        for process in processes.values():
            process.communicate()
    return None


if __name__ == "__main__":
    main()
