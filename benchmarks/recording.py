"""What recording costs, beside the other tools that watch GPU memory.

Needs a GPU and PyTorch, and for their workloads transformers, CuPy and RMM.

    python benchmarks/recording.py [--rounds 60] [--copies 3] [--tools allotrace ...] [--workloads "llama step" ...]

Each tool gets a process of its own. Host-side times differ between cores and drift, so the processes take turns:
a round gives each a short spell on every workload, on the same cores and in a new order. A slowdown is taken against
the same round's process with no tool, and the table shows the median over the rounds, with its 95% confidence
interval. Two processes differ by a few percent however long they run, which `--copies` averages out.
Ctrl-C ends the rounds early, and prints the table of those so far. So does the limit of `--seconds`.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib
import itertools
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from host_bound import gpt2_generation, llama_step
from rmm_build import build

SPELL_SECONDS = 0.02  # or one step: a shared host's speed changes within a second
WARM_UP_SECONDS = 3  # by when the journal is being compacted, as it is for most of a long run
ADDITIONS = 200
RMM_PAIRS = 5000  # for each thread

TOOLS: dict[str, dict[str, str]] = {
    "none": {},
    "none again": {},
    "empty subscriber": {},
    "empty hooks": {"ALLOTRACE": "1"},
    "allotrace": {"ALLOTRACE": "1"},
    "capped": {"ALLOTRACE": "1", "ALLOTRACE_MAX_SIZE": "16MiB"},
    "deep": {"ALLOTRACE": "deep"},
    "pools": {"ALLOTRACE": "pools"},
    "torch.profiler": {},
    "memory history": {},
    "stream sanitizer": {"TORCH_CUDA_SANITIZER": "1"},
    "compute-sanitizer": {},
    "rmm log": {},
}
FRAMEWORKS = ("training step", "llama step", "gpt-2 generation", "torch a + a", "cupy a + a")
RMM = {"rmm, 1 thread": 1, "rmm, 8 threads": 8}
WORKLOADS = (*FRAMEWORKS, *RMM)


def workloads_of(tool: str) -> tuple[str, ...]:
    if tool == "rmm log":
        return tuple(RMM)
    if tool in ("memory history", "stream sanitizer"):
        return FRAMEWORKS[:-1]
    return WORKLOADS if tool in ("none", "none again", "allotrace", "pools") else FRAMEWORKS


def training_step() -> Callable[[], None]:
    import torch

    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(32, 512, 768, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def additions(library: str) -> Callable[[], None]:
    module = importlib.import_module(library)
    array = module.ones(1024, device="cuda") if library == "torch" else module.ones(1024, "f4")

    def run() -> None:
        for _ in range(ADDITIONS):
            array + array

    return run


@functools.cache
def rmm_loop(is_logged: bool) -> Callable[[int, int], None]:
    import rmm

    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 1 << 24)
    rmm.mr.set_current_device_resource(rmm.mr.LoggingResourceAdaptor(pool, "rmm.csv") if is_logged else pool)
    return ctypes.CDLL("../rmm_loop.so").allocate_and_free


def make_workload(name: str, tool: str) -> tuple[Callable[[], object], int]:
    """With how many of its units one call runs."""
    if name in RMM:
        return functools.partial(rmm_loop(tool == "rmm log"), RMM[name], RMM_PAIRS), RMM[name] * RMM_PAIRS
    steps = {"training step": training_step, "llama step": llama_step, "gpt-2 generation": gpt2_generation}
    if name in steps:
        return steps[name](), 1
    return additions(name.split()[0]), ADDITIONS


def subscribe_and_do_nothing() -> None:
    """The least that any CUPTI tool costs: the callbacks that the recorder enables, each of which returns at once."""
    from allotrace.hooks import native

    native.start(os.path.abspath("unused.arrow"), is_main=True, late=True, with_cupti=True)
    empty_the_hooks()


def empty_the_hooks() -> None:
    """CUPTI and the pools still call the recorder, which returns at once."""
    from allotrace.hooks import native

    native.stop(at_exit=True)


def seconds_of(run: Callable[[], object], spell: float) -> float:
    """Of one call."""
    import torch

    torch.cuda.synchronize()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < spell:
        run()
        calls += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@contextlib.contextmanager
def on_cores_of(round_number: int) -> Iterator[None]:
    """Gives a core each to the threads that run the model, forward and backward. A tool's own threads stay free."""
    cores = sorted(os.sched_getaffinity(0))
    names = {int(path.parent.name): path.read_text() for path in Path("/proc/self/task").glob("*/comm")}
    threads = [os.getpid(), *(thread for thread, name in names.items() if name.startswith("pt_autograd"))]
    for place, thread in enumerate(threads, 2 * round_number):
        os.sched_setaffinity(thread, [cores[place % len(cores)]])
    yield
    for thread in threads:
        os.sched_setaffinity(thread, cores)


def serve(tool: str, wanted: list[str]) -> None:
    """For each round and workload named on stdin, prints the seconds that one unit takes."""
    import torch

    workloads = {name: make_workload(name, tool) for name in wanted if name in workloads_of(tool)}
    for run, _ in workloads.values():
        run()
    if tool == "empty subscriber":
        subscribe_and_do_nothing()
    if tool == "empty hooks":
        empty_the_hooks()
    if tool == "memory history":
        torch.cuda.memory._record_memory_history(stacks="python")
    for run, _ in workloads.values():
        seconds_of(run, WARM_UP_SECONDS / len(workloads))
    print("@ready", flush=True)
    for line in sys.stdin:
        round_number, name = line.strip().split(maxsplit=1)
        run, units = workloads[name]
        with contextlib.ExitStack() as stack:
            if tool == "torch.profiler":
                stack.enter_context(torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]))
            if name not in RMM:  # whose threads would inherit the one core
                stack.enter_context(on_cores_of(int(round_number)))
            seconds = seconds_of(run, SPELL_SECONDS)
        print(f"@{seconds / units}", flush=True)
    os._exit(0)  # nobody wants these traces written


def answer(process: subprocess.Popen[str]) -> str:
    """The next line that is ours. Empty if the process died."""
    return next((line[1:].strip() for line in process.stdout or () if line.startswith("@")), "")


@contextlib.contextmanager
def started(tools: list[str], workloads: list[str], copies: int) -> Iterator[dict[str, list[subprocess.Popen[str]]]]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if RMM.keys() & workloads:
            build("rmm_loop.cpp", Path(scratch, "rmm_loop.so"), "-shared", "-fPIC")
        processes: dict[str, list[subprocess.Popen[str]]] = {tool: [] for tool in tools}
        for index, tool in enumerate(tools * copies):
            (folder := Path(scratch, str(index))).mkdir()
            command = [tool] * (tool == "compute-sanitizer") + [
                sys.executable,
                os.path.abspath(__file__),
                "--serve",
                tool,
                "--workloads",
                *workloads,
            ]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, cwd=folder, env=os.environ | TOOLS[tool], **pipes)
            processes[tool].append(stack.enter_context(process))
        yield {tool: each for tool, each in processes.items() if all(map(answer, each))}


def median_bounds(values: list[float]) -> tuple[float, float]:
    """The two of them between which the true median lies, 95 times in 100."""
    ordered, outside = sorted(values), max(round(len(values) / 2 - 0.98 * len(values) ** 0.5) - 1, 0)
    return ordered[outside], ordered[-1 - outside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=math.inf, help="no round begins after so many")
    parser.add_argument("--copies", type=int, default=1, help="processes for each tool, which share its rounds")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.workloads)
    tools = [
        tool for tool in dict.fromkeys(["none", *options.tools]) if tool != "compute-sanitizer" or shutil.which(tool)
    ]
    times: dict[tuple[str, str], list[float]] = {}
    deadline = time.monotonic() + options.seconds
    with started(tools, options.workloads, options.copies) as processes:
        with contextlib.suppress(KeyboardInterrupt):
            rounds = itertools.takewhile(lambda _: time.monotonic() < deadline, range(options.rounds))
            for round_number, workload in ((number, name) for number in rounds for name in options.workloads):
                for tool, copies in random.Random(round_number).sample(list(processes.items()), len(processes)):
                    process = copies[round_number % len(copies)]
                    if workload in workloads_of(tool) and process.poll() is None:
                        print(round_number, workload, file=process.stdin, flush=True)
                        taken = float(answer(process) or "nan")
                        times.setdefault((workload, tool), []).append(taken)
        print(f"{min(map(len, times.values()), default=0)} rounds")
        for workload, tool in filter(times.__contains__, itertools.product(options.workloads, tools)):
            seconds = times[workload, tool]
            ratios = [mine / base for mine, base in zip(seconds, times[workload, "none"], strict=False)]
            middle, (low, high) = statistics.median(ratios), median_bounds(ratios)
            took = statistics.median(seconds) * 1e6
            print(f"{workload:16} {tool:18} {took:12,.2f} us {middle:7.3f}x  ({low:.3f} to {high:.3f})", flush=True)
    return None


if __name__ == "__main__":
    main()
