"""Replays a trace under one allocator after another."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Final

from allotrace.analysis import Analysis, Finding, Severity
from allotrace.analysis.findings.suppressions import Policy
from allotrace.errors import UserError
from allotrace.replay import gpu
from allotrace.replay.build_trace import assemble
from allotrace.replay.failure import ReplayEnd, end_of_replay
from allotrace.replay.models.backend import simulate
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_allocator import recorded_room
from allotrace.replay.requests import Kind, Outcome
from allotrace.replay.result import Result
from allotrace.replay.spec import Spec, exact_bytes, parse_spec
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

BACKENDS: Final = ("auto", "gpu", "model")

LATER_NEEDS_UNKNOWN: Final = (
    "The recorded program stopped when it ran out of memory. It may have needed more after that."
)


def replay(
    trace: Trace | Analysis,
    mr: Spec | str,
    backend: str = "auto",
    *,
    device_memory: int | None = None,
    oversubscribe: bool = False,
    confirm: bool = False,
    timed: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Run the trace under the allocator `mr`, and check what happens.

    `device_memory` is the size of the card to ask about. `progress` is called with a fraction, and may raise to cancel.
    On a GPU, `timed` costs a second run.
    Any thread may call this: CUDA is touched only in child processes.
    """
    replayer = Replayer(trace, backend, device_memory=device_memory, oversubscribe=oversubscribe)
    return replayer.run(mr, confirm=confirm, timed=timed, progress=progress)


def _part_of(report: Progress, start: float, share: float) -> Progress:
    return lambda fraction: report(start + share * fraction)


class Replayer:
    """Does the work that does not depend on the allocator once."""

    def __init__(
        self,
        trace: Trace | Analysis,
        backend: str = "auto",
        *,
        device_memory: int | None = None,
        oversubscribe: bool = False,
        policy: Policy | None = None,
    ) -> None:
        """`policy` names the findings to leave out."""
        if backend not in BACKENDS:
            raise UserError(f"there is no backend named {backend!r}. Choose {', '.join(BACKENDS)}.")
        if device_memory is not None and not 0 < device_memory < 1 << 60:
            raise UserError("the device's memory must be above 0, and a size that a card could have.")
        self._policy = policy or Policy()
        self.analysis = trace if isinstance(trace, Analysis) else Analysis(trace)
        self._backend, self._device_memory, self._oversubscribe = backend, device_memory, oversubscribe

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.analysis)

    @cached_property
    def _card(self) -> gpu.Card | str:
        return gpu.find_card()

    def on_card(self, device_memory: int | None) -> "Replayer":
        """The same, asking about a card of another size."""
        other = copy(self)
        other.plan, other._device_memory = self.plan, device_memory
        return other

    def run(
        self, mr: Spec | str, *, confirm: bool = False, timed: bool = True, progress: Progress | None = None
    ) -> Result:
        spec = parse_spec(str(mr))
        report = progress or (lambda _: None)
        report(0.0)
        card, notices = self._choose_card(spec, confirm)
        plan = self.plan
        notices += self.analysis.limits
        report(0.1)

        # The model runs in any case: it says whether managed memory would be safe on the card.
        specs, outcomes, refusal = {}, {}, ""
        for device in plan.devices:
            room = self._room(device, card)
            specs[device] = spec.sized(room, plan.peak_demand(device))
            outcomes[device] = simulate(plan.on(device)[1], specs[device], room, plan.default_streams[device])
            refusal = refusal or self._refusal(spec, outcomes[device], room)
            report(0.2)
        jobs = {}
        if card and not refusal:
            for done, device in enumerate(plan.devices):
                jobs[device] = gpu.Job(plan, device, specs[device], card, self._device_memory, self._oversubscribe)
                part = _part_of(report, 0.2 + 0.6 * done / len(specs), 0.6 / len(specs))
                outcomes[device] = jobs[device].run(part, timed)

        fullest = max(outcomes, key=lambda device: outcomes[device].peak_reserved_bytes, default=None)
        resolved = spec.sized(None, 0) if fullest is None else specs[fullest]
        ending = ReplayEnd(NONE, error=refusal) if refusal else end_of_replay(plan, outcomes)
        replayed = assemble(plan, spec, {} if refusal else outcomes, ending.last_row, self._meta(resolved, card))
        report(0.85)
        result = Result(str(mr), str(resolved), "gpu" if card else "model", replayed, notices=notices)
        result.is_refused = bool(refusal)
        result.error, result.findings = ending.error, self._findings(replayed, ending)
        if ending.failed_row != NONE:
            result.failure = self.analysis.operation("failed", plan.trace.events.origin[ending.failed_row])
        elif result.ok and plan.ends_in_failure:
            notices.append(LATER_NEEDS_UNKNOWN)
        if fullest is None:
            notices.append("The trace has no block that another allocator could serve.")
        else:
            self._measure(result, fullest, outcomes, ending.last_row)
            result.is_estimate = spec.base == "async" and not card
        if confirm:
            gpu.confirm_races(result, plan, jobs, lambda: report(0.95))
        report(1.0)
        return result

    def _choose_card(self, spec: Spec, confirm: bool) -> tuple[gpu.Card | None, list[str]]:
        obstacle = "--backend model was given"
        if self._backend != "model":
            obstacle = gpu.missing_library(spec) or (self._card if isinstance(self._card, str) else "")
        if not obstacle and isinstance(self._card, gpu.Card):
            if (self._device_memory or 0) <= self._card.free_bytes:
                return self._card, []
            obstacle = f"{self._card.name} has only {format_bytes(self._card.free_bytes)} free"
        if confirm or self._backend == "gpu":
            raise UserError(f"cannot {'confirm races' if confirm else 'replay'} on a GPU: {obstacle}.")
        notices = [] if self._backend == "model" else [f"This ran on a model of the allocator, because {obstacle}."]
        if any(self._room(device, None) is None for device in self.plan.devices):
            notices.append("The trace does not give the card's size, so it has no limit here. Set --device-memory.")
        return None, notices

    def _room(self, device: int, card: gpu.Card | None) -> int | None:
        return self._device_memory or (card.free_bytes if card else recorded_room(self.analysis, device))

    def _refusal(self, spec: Spec, predicted: Outcome, room: int | None) -> str:
        """Managed memory never runs out, but a card that must page it can stop responding."""
        if spec.base != "managed" or self._oversubscribe or room is None:
            return ""
        free = room - predicted.peak_card_bytes
        if predicted.peak_reserved_bytes <= free:
            return ""
        return (
            f"refused: it needs {format_bytes(predicted.peak_reserved_bytes)} of managed memory, and the card has "
            f"{format_bytes(free)} free. Give --oversubscribe to run it anyway; that can hang a GPU."
        )

    def _meta(self, spec: Spec, card: gpu.Card | None) -> Meta:
        meta = self.analysis.trace.meta
        devices = {device.index: device for device in meta.devices}
        for index in self.plan.devices:
            if total := self._device_memory or (card and card.total_bytes):
                devices[index] = replace(meta.device(index), total_bytes=total)
        settings = {key: value for key, value in meta.settings.items() if not key.startswith("replay.")}
        settings |= {"replay.mr": str(spec), "replay.backend": "gpu" if card else "model"}
        if self._device_memory:
            settings["replay.device_memory"] = exact_bytes(self._device_memory)
        pools = [*meta.pools, spec.pool]
        return replace(
            meta, source="replay", deep=False, devices=list(devices.values()), pools=pools, settings=settings
        )

    def _findings(self, replayed: Trace, ending: ReplayEnd) -> list[Finding]:
        """The checker's verdict on the replay, in terms of the recording."""
        checked = Analysis(replayed)
        origin, recorded = replayed.events.origin, self.analysis.blocks
        is_cut_short = ending.last_row < len(self.plan.trace) - 1
        findings = []
        for finding in self._policy.apply(checked.findings)[0]:
            if is_cut_short and finding.kind == "leak" and finding.severity == Severity.NOTE:
                continue
            if finding.kind == "out-of-memory" and ending.failed_row != NONE:
                is_the_failure = origin[finding.ops[0].event] == self.plan.trace.events.origin[ending.failed_row]
                finding = ending.explain(finding) if is_the_failure else finding
            rows = origin[checked.blocks.alloc[list(finding.blocks)]]
            blocks = [
                BlockId(b)
                for b, row in zip(recorded.target[rows], rows, strict=True)
                if b != NONE and recorded.alloc[b] == row
            ]
            wait = finding.missing_wait
            findings.append(
                replace(
                    finding,
                    ops=tuple(replace(op, event=Row(origin[op.event])) for op in finding.ops),
                    blocks=tuple(dict.fromkeys(blocks)),
                    missing_wait=wait and (Row(origin[wait[0]]), Row(origin[wait[1]])),
                )
            )
        return findings

    def _measure(self, result: Result, device: int, outcomes: dict[int, Outcome], last_row: Row) -> None:
        plan, outcome = self.plan, outcomes[device]
        table = plan.on(device)[1]
        served = (outcome.addresses != 0) & ((table["row"] <= last_row) | (last_row == NONE))
        result.peak_reserved_bytes = outcome.peak_reserved_bytes
        result.peak_live_bytes = plan.peak_demand(device, Kind.ALLOCATE, served)
        result.peak_other_bytes = plan.peak_demand(device, Kind.HOLD, served)
        if all(each.seconds is not None for each in outcomes.values()):
            result.seconds = sum(each.seconds or 0 for each in outcomes.values())
            result.allocator_seconds = sum(each.allocator_seconds or 0 for each in outcomes.values())
