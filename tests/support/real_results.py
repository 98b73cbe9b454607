"""What the real allocators did on a GPU, to hold the models to.

    python tests/support/real_results.py                        # print how the models compare
    python tests/support/real_results.py --measure [TRACE...]   # on a GPU: run each allocator, and rewrite measured.npz
    python tests/support/real_results.py --recorded TRACE...    # rewrite recorded.npz from what these programs got

A fixture holds each workload's requests too, so it outlives changes to the recordings and the generator.
"""

import argparse
import gc
import json
import multiprocessing
import sys
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module
from itertools import permutations
from pathlib import Path

import numpy as np
from programs import RMM_LOG, TESTS, random_requests

from allotrace.analysis import Analysis
from allotrace.arrays import append
from allotrace.replay import gpu, parse_spec
from allotrace.replay.gpu.driver import Device
from allotrace.replay.gpu.executor import Executor
from allotrace.replay.gpu.steps import TOUCH, Action, Script
from allotrace.replay.gpu.worker import make_allocator
from allotrace.replay.models.backend import simulate
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_allocator import RecordedAllocators
from allotrace.replay.requests import REQUEST, Kind
from allotrace.replay.selection import Selection
from allotrace.replay.torch_settings import setting_text
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Op
from allotrace.units import GIB, MIB

FIXTURES = TESTS / "data" / "replay"
CARD_BYTES = 4 * GIB

ROOMY = ["pool,initial=16MiB", "arena,size=2GiB", "binning,min=256,max=256KiB:pool,initial=128MiB", "cupy", "torch"]
# Under these a random workload runs into the limit, and the allocator must give memory back, merge or fail.
TIGHT = ["pool,initial=8MiB,max=320MiB", "arena,size=260MiB", "cupy,max=320MiB", "torch,max=320MiB"]
TUNED = ["torch,expandable=true", "torch,max=320MiB,expandable=true", "torch,max=400MiB,max_split=24MiB", "async"]


@dataclass
class Answers:
    addresses: np.ndarray  # for each request
    slabs: np.ndarray  # where the slab under each of those starts
    failures: list[int]
    peak: int

    @property
    def offsets(self):
        return (self.addresses - self.slabs)[self.addresses != 0].tolist()


@dataclass
class Run:
    workload: str
    mr: str
    default_stream: int
    requests: np.ndarray
    real: Answers

    def __str__(self):
        return f"{self.workload}-{self.mr}"

    @property
    def streams(self):
        return len(np.unique(self.requests["stream"][self.requests["kind"] <= Kind.RELEASE]))

    def modelled(self, with_real_ties=True):
        """Ties are broken by addresses that differ from run to run: those of slabs, and of objects on the host.

        With the real ones, a model has no freedom left. The order of RMM's events was not seen, so each is tried.
        """
        if not with_real_ties:
            return self._answers(self._simulate())
        start = parse_spec(self.mr).options.get("initial", np.inf)
        first = np.argmax((self.real.slabs != 0) & (self.requests["size"] <= start))
        hints = {"slab_addresses": append(self.real.slabs, self.real.slabs[first])}
        hints["block_addresses"] = self.real.addresses
        streams = sorted(
            {self.default_stream, *self.requests["stream"][self.requests["kind"] <= Kind.RELEASE].tolist()}
        )
        orders = permutations(streams) if self.mr.startswith(("pool", "fixed", "binning")) else [()]
        tries = (self._simulate(**hints, stream_order=order) for order in orders)
        is_served = self.real.addresses != 0
        return self._answers(max(tries, key=lambda tried: (tried.addresses == self.real.addresses)[is_served].sum()))

    def _simulate(self, **hints):
        return simulate(self.requests, parse_spec(self.mr), CARD_BYTES, self.default_stream, **hints)

    def _answers(self, outcome):
        addresses = np.where(self.requests["kind"] == Kind.ALLOCATE, outcome.addresses, np.uint64(0))
        calls = outcome.calls[np.isin(outcome.calls["op"], (Op.ALLOC, Op.FREE)) & (outcome.calls["result"] == 0)]
        pending, starts, slabs = calls[["request", "op", "address"]].tolist()[::-1], set(), np.zeros_like(addresses)
        for index in np.flatnonzero(addresses).tolist():
            while pending and pending[-1][0] <= index:
                _, op, start = pending.pop()
                (starts.add if op == Op.ALLOC else starts.discard)(start)
            address = int(addresses[index])
            slabs[index] = max(start for start in starts if start <= address)
        return Answers(addresses, slabs, outcome.failures["request"].tolist(), outcome.peak_reserved_bytes)


def load():
    runs = []
    for path in sorted(FIXTURES.glob("*.npz")):
        with np.load(path) as file:
            for index, (workload, mr, stream, failures, peak) in enumerate(json.loads(str(file["index"]))["runs"]):
                real = Answers(file[f"{index}.addresses"], file[f"{index}.slabs"], failures, peak)
                runs.append(Run(f"{path.stem}:{workload}", mr, stream, file[workload].astype(REQUEST), real))
    return runs


def save(name, runs, card, versions):
    rows = [[run.workload, run.mr, run.default_stream, run.real.failures, run.real.peak] for run in runs]
    arrays = {run.workload: run.requests for run in runs}
    for index, run in enumerate(runs):
        arrays |= {f"{index}.addresses": run.real.addresses, f"{index}.slabs": run.real.slabs}
    np.savez_compressed(FIXTURES / name, index=json.dumps({"card": card, "versions": versions, "runs": rows}), **arrays)


def own_requests(plan):
    """What the program held outside its allocator is no part of this comparison."""
    requests = plan.requests.copy()
    requests["size"][requests["kind"] >= Kind.HOLD] = 0
    return requests


def extract(recordings):
    runs, versions = [], {}
    for path in recordings:
        analysis = Analysis(load_trace(path))
        plan, blocks, meta = Plan(analysis), analysis.blocks, analysis.trace.meta
        selection = Selection(analysis)
        served = np.flatnonzero(selection.moves & (blocks.size > 0))
        peak = analysis.accounts.curve_of(np.flatnonzero(selection.old_slabs)).peak
        real = Answers(*np.zeros((2, len(plan.requests)), np.uint64), [], peak)
        real.addresses[plan.request_of[served]] = blocks.address[served]
        real.slabs[plan.request_of[served]] = blocks.address[blocks.parent[served]]
        spec = RecordedAllocators(Plan(analysis), 0)[0].spec
        runs.append(Run(path.stem.removesuffix("-ok"), str(spec), plan.default_streams[0], own_requests(plan), real))
        versions[spec.pool.library] = meta.versions.get(spec.pool.library)
    save("recorded", runs, meta.device(0).name, versions)


def workloads(recordings):
    for seed, streams in ((1, 1), (2, 1), (3, 4)):
        yield f"random{seed}", random_requests(seed, streams), ROOMY + TIGHT + TUNED
    yield "random4", random_requests(4, 2), ROOMY
    for seed, streams in ((5, 1), (6, 4)):
        yield f"small{seed}", random_requests(seed, streams, largest=MIB), ["fixed,size=1MiB,blocks=16"]
    yield "rmm_log", load_trace(RMM_LOG), [*ROOMY, "async"]
    for path in recordings:
        yield path.name.partition(".")[0], load_trace(path), ROOMY


def serve(device, spec, script_steps, count):
    """One workload's requests and streams, with nothing else, through the real allocator."""
    from cuda.bindings import driver

    allocator = make_allocator(spec, CARD_BYTES)
    answers = Answers(np.zeros(count, np.uint64), np.zeros(count, np.uint64), [], 0)
    executor = Executor(device, allocator, script_steps, np.zeros(0, TOUCH), answers.addresses, np.zeros(1, np.int64))
    live, cuda_pool = {}, None
    for index in range(len(script_steps)):
        step = executor.step(index)
        try:
            executor.advance(index, index + 1)
        except MemoryError:
            answers.failures.append(step.block)
            if not step.option:
                break
        if step.action == Action.ALLOCATE and (address := int(answers.addresses[step.block])):
            live[step.block] = address
            answers.slabs[step.block] = int(driver.cuMemGetAddressRange(address)[1])
            answers.peak = max(answers.peak, allocator.limited_bytes())
            if spec.name == "async" and cuda_pool is None:
                cuda_pool = device.pool_of(address)
        elif step.action == Action.RELEASE:
            live.pop(step.block, None)
    device.sync()
    if cuda_pool is not None:
        answers.peak = device.peak_reserve(cuda_pool)
    for address in live.values() if spec.pool.library != "rmm" else []:
        allocator.deallocate(address, 0, None)
    allocator.trim()
    return answers


def serve_all(jobs):
    """In a process of its own, as PyTorch reads its settings once."""
    device, answers = Device(), []
    for job in jobs:
        answers.append(serve(device, *job))
        gc.collect()
    library = jobs[0][0].pool.library
    return {library: import_module(library).__version__}, answers


def measure(recordings, seconds):
    card = gpu.find_card()
    if isinstance(card, str):
        sys.exit(card)
    groups = defaultdict(list)
    for name, trace, specs in workloads(recordings):
        plan = Plan(Analysis(trace))
        kept = (Action.ALLOCATE, Action.RELEASE, Action.TRIM, Action.CREATE_STREAM, Action.DESTROY_STREAM)
        for spec in (parse_spec(mr).sized(None, 0) for mr in specs):
            steps = Script(plan, 0, spec).steps
            steps = steps[np.isin(steps["action"], kept)]
            head = (name, str(spec), plan.default_streams[0], own_requests(plan))
            groups[spec.name, setting_text(spec.options)].append((head, (spec, steps, len(plan.requests))))
    runs, versions = [], {}
    with multiprocessing.get_context("spawn").Pool(len(groups), maxtasksperchild=1) as pool:
        waiting = {key: pool.apply_async(serve_all, [[job for _, job in jobs]]) for key, jobs in groups.items()}
        for key, jobs in groups.items():
            try:
                version, answers = waiting[key].get(seconds)
            except Exception as error:
                print(f"{key} gave no results: {error!r}", file=sys.stderr)
                continue
            versions |= version
            runs += [Run(*head, real) for (head, _), real in zip(jobs, answers, strict=True)]
            save("measured", runs, card.name, versions)


def compare():
    print(f"{'':90}with the real run's ties        with the model's")
    print(f"{'workload':36}{'allocator':46}streams    peak  offsets  failures     peak  offsets  failures")
    for run in load():
        line = f"{run.workload:36}{run.mr:46}{run.streams:7}"
        for model in (run.modelled(), run.modelled(with_real_ties=False)):
            same = sum(a == b for a, b in zip(run.real.offsets, model.offsets, strict=False)) / len(run.real.offsets)
            line += f"{model.peak / run.real.peak:8.4f}{same:9.1%}  {model.failures == run.real.failures!s:9}"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--measure", nargs="*", type=Path, metavar="RECORDING", help="further traces to run")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each allocator")
    parser.add_argument("--recorded", nargs="+", type=Path, metavar="TRACE")
    arguments = parser.parse_args()
    if arguments.measure is not None:
        measure(arguments.measure, arguments.timeout)
    if arguments.recorded:
        extract(arguments.recorded)
    compare()
