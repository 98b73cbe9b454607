"""Runs one device's script in child processes, so that a crash or a sticky error is only a result."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.errors import TraceError, UserError
from allotrace.replay.build_trace import ALLOCATOR_OPS
from allotrace.replay.gpu.detect import Card
from allotrace.replay.gpu.race_probe import Race
from allotrace.replay.gpu.steps import Action, Script
from allotrace.replay.plan import Plan
from allotrace.replay.requests import CALL, CALL_COLUMNS, FAILURE, Kind, Outcome
from allotrace.replay.spec import Spec
from allotrace.replay.streams import looked_up
from allotrace.trace.ids import Row
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.trace import Trace

PATIENCE_SECONDS: Final = 180
"""How long one step, or the child's start, may take."""

CHILD: Final = [sys.executable, "-m", "allotrace.replay.gpu.worker"]


@dataclass
class Job:
    plan: Plan
    device: int
    spec: Spec
    card: Card
    device_memory: int | None
    oversubscribe: bool

    @cached_property
    def script(self) -> Script:
        return Script(self.plan, self.device, self.spec)

    def run(self, progress: Callable[[float], None], timed: bool) -> Outcome:
        """Once under the recorder, to see the allocator's own calls, and once without it, to time them."""
        with self._folder() as folder:
            answer = self._perform(folder, lambda part: progress(part / 2), recorded=True)
            outcome = Outcome(np.load(folder / "addresses.npy"))
            outcome.failures = np.array([tuple(failure) for failure in answer.get("failures", [])], FAILURE)
            position = int(np.load(folder / "position.npy")[0])
            if "crash" in answer:
                outcome.crash = f"the replay's process ended early: {answer['crash']}."
                outcome.crash_row = Row(self.script.steps["row"][max(position, 0)])
            try:
                recording = load_trace(folder / "child.arrow")
            except TraceError:
                why = outcome.crash or _last_words(folder)
                raise UserError(
                    f"cannot replay on the GPU, as nothing was recorded: {why} Try --backend model."
                ) from None
        outcome.calls = allocator_calls(recording, self.script.steps, self.plan.default_streams[self.device])
        outcome.peak_reserved_bytes = answer.get("peak_reserved_bytes", peak_reserve(outcome.calls))
        if timed and "seconds" in answer:
            with self._folder() as folder:
                answer = self._perform(folder, lambda part: progress(0.5 + part / 2))
            outcome.seconds, outcome.allocator_seconds = answer.get("seconds"), answer.get("allocator_seconds")
        return outcome

    def provoke(self, race: Race, poll: Callable[[], None]) -> tuple[int, str]:
        """The plan's row that overtook the early one, or NONE; and how the child crashed, if it did."""
        with self._folder(race) as folder:
            answer = self._perform(folder, lambda _: poll())
        return answer.get("tag", NONE), answer.get("crash", "")

    def _limit(self) -> int | None:
        """The most that the allocator may take. For managed memory this backs up the model's prediction."""
        if self.spec.base == "managed" and self.oversubscribe:
            return None
        room = self.device_memory or (self.card.free_bytes if self.spec.base == "managed" else None)
        held = self.plan.peak_demand(self.device, Kind.HOLD, ~self.script.requests["may_fail"])
        return room and max(room - held, 0)

    @contextmanager
    def _folder(self, race: Race | None = None) -> Iterator[Path]:
        with TemporaryDirectory(prefix="allotrace-replay-") as name:
            folder = Path(name)
            orders = {
                "mr": str(self.spec),
                "limit": self._limit(),
                "card_bytes": None if self.spec.base == "managed" else self.device_memory,
                "race": race and astuple(race),
            }
            (folder / "orders.json").write_text(json.dumps(orders))
            np.save(folder / "steps.npy", self.script.steps)
            np.save(folder / "touches.npy", self.script.touches)
            np.save(folder / "addresses.npy", np.zeros(len(self.script.requests), np.uint64))
            np.save(folder / "position.npy", np.array([NONE], np.int64))
            yield folder

    def _perform(self, folder: Path, progress: Callable[[float], None], recorded: bool = False) -> dict[str, Any]:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ALLOTRACE")}
        # Streams that share a hardware queue would wait for each other's held kernels.
        environment |= {"ALLOTRACE": str(int(recorded)), "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for every core, to no purpose
        environment["ALLOTRACE_OUT"] = str(folder / "child.arrow")
        if path := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        position = np.load(folder / "position.npy", mmap_mode="r")
        with (folder / "log").open("wb") as log:
            child = subprocess.Popen(
                CHILD, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            seen, since = int(NONE), time.monotonic()
            while child.poll() is None:
                if position[0] != seen:
                    seen, since = int(position[0]), time.monotonic()
                elif time.monotonic() - since > PATIENCE_SECONDS:
                    return {"crash": f"it made no progress for {PATIENCE_SECONDS} seconds"}
                progress((seen + 1) / len(self.script.steps))
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.05)
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):
                child.wait(10)
        with suppress(OSError, ValueError):
            return dict(json.loads((folder / "answer.json").read_text()))
        if child.returncode < 0:
            return {"crash": f"it was killed by a signal ({signal.strsignal(-child.returncode)})"}
        return {"crash": _last_words(folder)}


def _last_words(folder: Path) -> str:
    lines = (folder / "log").read_text(errors="replace").splitlines()
    wanted = [line for line in lines if "Error" in line] or lines or ["it said nothing"]
    return wanted[-1].strip()[:300]


def allocator_calls(recording: Trace, steps: NDArray[np.void], default_stream: int) -> NDArray[np.void]:
    """The CUDA calls made while a request was served, with the program's ids for its streams."""
    events = recording.events
    # The child stamps the building of the allocator as one step more, and what is no step as NONE.
    actions = append(steps["action"], [Action.ALLOCATE, Action.LAUNCH])[events.origin]
    made = np.flatnonzero((events.op == Op.STREAM_CREATE) & (actions == Action.CREATE_STREAM))
    streams = dict(zip(events.stream[made].tolist(), steps["stream"][events.origin[made]].tolist(), strict=True))
    rows = events.where(*ALLOCATOR_OPS)
    rows = rows[(actions[rows] <= Action.TRIM) & (events.pool[rows] == 0)]
    rows = rows[(events.op[rows] != Op.FREE) | (events.address[rows] != 0)]

    calls = np.zeros(len(rows), CALL)
    calls["request"] = append(steps["other"], NONE)[events.origin[rows]]
    for name in CALL_COLUMNS:
        calls[name] = getattr(events, name)[rows]
    named = calls["stream"] != NONE
    calls["stream"][named] = looked_up(streams, calls["stream"][named], default_stream)
    # An allocator that retries takes its own failure out of the last-error slot.
    calls["flags"][calls["op"] != Op.PREFETCH] &= np.uint32(Flag.ASYNC | Flag.VIRTUAL)
    sizes: dict[int, int] = {}
    for index in np.flatnonzero(np.isin(calls["op"], (Op.ALLOC, Op.FREE)) & (calls["result"] == 0)).tolist():
        call = calls[index]
        if call["op"] == Op.ALLOC:
            sizes[int(call["address"])] = int(call["size"])
        elif not call["flags"] & Flag.VIRTUAL:
            call["size"] = sizes.pop(int(call["address"]), 0)
    return calls


def peak_reserve(calls: NDArray[np.void]) -> int:
    signs = (calls["op"] == Op.ALLOC).astype(np.int64) - (calls["op"] == Op.FREE)
    return int(np.cumsum(signs * (calls["result"] == 0) * calls["size"].astype(np.int64)).max(initial=0))
