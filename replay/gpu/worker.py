"""The process that talks to CUDA. It finds its orders in the folder it starts in, and leaves its answers there."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from allotrace.replay.gpu.driver import CudaError, Device
from allotrace.replay.gpu.executor import Executor
from allotrace.replay.gpu.race_probe import Race, RaceProbe
from allotrace.replay.gpu.steps import Action
from allotrace.replay.libraries import binding_of
from allotrace.replay.libraries.base import RealAllocator
from allotrace.replay.requests import Reason
from allotrace.replay.spec import Spec, parse_spec
from allotrace.trace.schema import NONE


def make_allocator(spec: Spec, limit: int | None) -> RealAllocator:
    return binding_of(spec).create(spec, limit)


def execute_job(folder: Path, device: Device, stamp: Callable[[int], object] | None = None) -> dict[str, Any]:
    """`stamp`, a ctypes function, marks the calls that follow with a step's number.

    One past the last stands for building the allocator.
    """
    mark = stamp or int
    orders = json.loads((folder / "orders.json").read_text())
    spec, limit = parse_spec(orders["mr"]), orders["limit"]
    steps = np.load(folder / "steps.npy", mmap_mode="r")
    # Mapped, so that a crash loses neither.
    addresses, position = (np.load(folder / f"{name}.npy", mmap_mode="r+") for name in ("addresses", "position"))
    failures: list[tuple[int, int, int]] = []
    answer: dict[str, Any] = {"failures": failures}

    def free_bytes(used: int) -> int:
        return max(orders["card_bytes"] - used, 0) if orders["card_bytes"] else device.free_bytes()

    mark(len(steps))
    try:
        allocator = make_allocator(spec, limit)
        device.sync()
    except MemoryError as error:
        failures.append((NONE, binding_of(spec).reason_for(error, spec, limit), free_bytes(0)))
        return answer
    finally:
        mark(NONE)
    touches = np.load(folder / "touches.npy")
    executor = (RaceProbe if orders["race"] else Executor)(
        device, allocator, steps, touches, addresses, position, stamp
    )
    executor.card_bytes = orders["card_bytes"]
    if isinstance(executor, RaceProbe):
        executor.watch(Race(*orders["race"]))

    cuda_pool, wants_pool, place, count = None, spec.base == "async", position.data, len(steps)
    began = perf_counter()
    while (index := place[0] + 1) < count and not executor.is_finished():
        try:
            executor.advance(index, index + 1 if wants_pool else count)
        except MemoryError as error:
            step = executor.step(place[0])
            if step.action not in (Action.ALLOCATE, Action.HOLD):
                raise
            reason = (
                binding_of(spec).reason_for(error, spec, limit) if step.action == Action.ALLOCATE else Reason.CARD_FULL
            )
            failures.append((step.block, reason, free_bytes(allocator.limited_bytes() + executor.held_bytes)))
            if not step.option:
                break
        if wants_pool and (step := executor.step(index)).action == Action.ALLOCATE and addresses[step.block]:
            cuda_pool, wants_pool = device.pool_of(int(addresses[step.block])), False
    mark(NONE)
    device.sync()
    answer |= {"seconds": perf_counter() - began, "allocator_seconds": executor.allocator_ns / 1e9}
    if cuda_pool is not None:
        answer["peak_reserved_bytes"] = device.peak_reserve(cuda_pool)
    if isinstance(executor, RaceProbe):
        answer["tag"] = executor.verdict()
    return answer


def main() -> None:
    stamp: Callable[[int], object] | None = None
    if os.environ.get("ALLOTRACE") == "1":
        from allotrace.hooks.native import recorder

        stamp = recorder().allotrace_set_origin
    try:
        answer = execute_job(Path(), Device(), stamp)
    except (CudaError, MemoryError, RuntimeError) as error:
        (stamp or int)(NONE)
        answer = {"crash": str(error).strip().partition("\n")[0] or type(error).__name__}
    Path("answer.json").write_text(json.dumps(answer))
    # Tearing the libraries down is slow, and the parent reads the recorder's journal as it is.
    os._exit(0)


if __name__ == "__main__":
    main()
