"""Replays a trace under one allocator after another."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Final

import numpy as np

from allotrace.analysis import Analysis, Finding, Severity
from allotrace.analysis.findings.finding import fold_repeats
from allotrace.analysis.findings.suppressions import Policy
from allotrace.analysis.rules import out_of_memory
from allotrace.errors import UserError
from allotrace.replay import gpu, measure
from allotrace.replay.backend_choice import Backend, is_one_allocator, size_on_gpu
from allotrace.replay.build_trace import assemble
from allotrace.replay.failure import ReplayEnd, end_of_replay, first_lasting_failure
from allotrace.replay.layout import Layout
from allotrace.replay.plan import Plan
from allotrace.replay.recommend import Cost
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.remedies import with_remedies
from allotrace.replay.requests import Kind, Outcome
from allotrace.replay.result import Result
from allotrace.replay.room import Room
from allotrace.replay.self_check import compare
from allotrace.replay.setup_code import adoption, can_adopt, libraries_of
from allotrace.replay.spec import Spec, exact_bytes, parse_spec
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

LATER_NEEDS_UNKNOWN: Final = (
    "The recorded program stopped when it ran out of memory. It may have needed more after that."
)


def replay(
    trace: Trace | Analysis,
    mr: Spec | str | None = None,
    backend: str = "auto",
    *,
    device_memory: int | None = None,
    oversubscribe: bool = False,
    confirm: bool = False,
    timed: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Run the trace under the allocator `mr`, or by default under its own, and check what happens.

    `device_memory` is the size of a card to ask about, in place of the room that the run had.
    `progress` is called with a fraction, and may raise to cancel.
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
        room: Room | None = None,
    ) -> None:
        """`policy` names the findings to leave out. With a `room`, an allocator starts empty and has exactly that."""
        self._backend = Backend(backend)
        if device_memory is not None and not 0 < device_memory < 1 << 60:
            raise UserError("the device's memory must be above 0, and a size that a card could have.")
        self._policy, self._room = policy or Policy(), room
        self.analysis = trace if isinstance(trace, Analysis) else Analysis(trace)
        self._device_memory, self._oversubscribe = device_memory, oversubscribe

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.analysis)

    @cached_property
    def devices(self) -> dict[int, RecordedDevice]:
        return {device: RecordedDevice(self.plan, device) for device in self.plan.all_devices}

    @cached_property
    def libraries(self) -> set[str]:
        return libraries_of(self.analysis)

    def on_card(self, device_memory: int | None) -> "Replayer":
        """The same, asking about a card of another size."""
        other = copy(self)
        other.plan, other.devices, other._device_memory = self.plan, self.devices, device_memory
        return other

    def run(
        self,
        mr: Spec | str | None = None,
        *,
        confirm: bool = False,
        timed: bool = True,
        progress: Progress | None = None,
    ) -> Result:
        spec = None if mr is None else parse_spec(str(mr))
        report = progress or (lambda _: None)
        report(0.0)
        plan = self.plan
        layouts, rooms = self._layouts(spec)
        card, notices = self._backend.choose(spec, self.devices, layouts, rooms, self._device_memory, confirm)
        if card and not self._device_memory:
            layouts, rooms = self._layouts(spec, card)
        notices += self.analysis.limits
        report(0.1)

        # The model runs in any case: it says whether managed memory would be safe on the card.
        modelled, refusal = {}, ""
        for device, layout in layouts.items():
            modelled[device] = layout.simulate(self.devices[device].requests)
            if spec or card or self._device_memory:
                refusal = refusal or self._refusal(layout, modelled[device], rooms[device])
            report(0.2)
        outcomes, jobs = dict(modelled), {}
        if card and not refusal:
            for done, device in enumerate(plan.devices):
                size = size_on_gpu(
                    self.devices[device], layouts[device], rooms[device], card, bool(self._device_memory)
                )
                jobs[device] = gpu.Job(plan, device, layouts[device].specs[0], card, size, self._oversubscribe)
                part = _part_of(report, 0.2 + 0.6 * done / len(layouts), 0.6 / len(layouts))
                outcomes[device] = jobs[device].run(part, timed)

        fullest = max(outcomes, key=lambda device: outcomes[device].peak_reserved_bytes, default=None)
        specs = [(spec or Spec("cuda")).sized(None, 0)] if fullest is None else layouts[fullest].specs
        ending = ReplayEnd(NONE, error=refusal) if refusal else end_of_replay(plan, outcomes)
        checked = Analysis(
            assemble(plan, layouts, {} if refusal else outcomes, ending.last_row, self._meta(specs, card))
        )
        report(0.85)
        resolved = " + ".join(dict.fromkeys(map(str, specs or [spec or Spec("cuda")])))
        name = self._recorded_name(fullest) if mr is None else str(mr)
        result = Result(name, resolved, "gpu" if card else "model", checked.trace, notices=notices)
        result.is_refused = bool(refusal)
        result.error, result.findings = ending.error, self._findings(checked, ending)
        if ending.failed_row != NONE:
            result.failure = self.analysis.operation("failed", plan.trace.events.origin[ending.failed_row])
        if fullest is not None:
            failing = fullest if ending.failed_row == NONE else int(plan.trace.events.device[ending.failed_row])
            result.room = rooms.get(failing, rooms[fullest])
            self._measure(result, checked, fullest, layouts[fullest], outcomes, ending.last_row)
            result.is_estimate = not card and any(each.base == "async" for each in specs)
        if spec is None and not self._device_memory and not refusal:
            self._check_against_recording(result, modelled, fullest)
        self._describe(result, spec)
        if confirm:
            gpu.confirm_races(result, plan, jobs, lambda: report(0.95))
        report(1.0)
        return result

    def _layouts(self, spec: Spec | None, card: gpu.Card | None = None) -> tuple[dict[int, Layout], dict[int, Room]]:
        def lay_out(device: RecordedDevice, room: Room | None) -> tuple[Layout, Room]:
            return device.under(spec, room, is_seeded=not self._room) if spec else device.as_recorded(room)

        layouts, rooms = {}, {}
        for index, device in self.devices.items():
            room = self._room or (device.room.of_size(self._device_memory) if self._device_memory else None)
            layouts[index], rooms[index] = lay_out(device, room)
            if card and not rooms[index].is_limit and card.free_bytes < (rooms[index].bytes or 1 << 62):
                layouts[index], rooms[index] = lay_out(device, Room(card.free_bytes, f"what {card.name} has free"))
        return layouts, rooms

    def _recorded_name(self, device: int | None) -> str:
        allocators = [] if device is None else self.devices[device].allocators
        return " + ".join(dict.fromkeys(str(each.spec) for each in allocators)) or "cuda"

    def _check_against_recording(self, result: Result, outcomes: dict[int, Outcome], fullest: int | None) -> None:
        agreements = {device: compare(self.devices[device], outcome) for device, outcome in outcomes.items()}
        if fullest is not None:
            parted = [each for each in agreements.values() if each.parts_at is not None]
            earliest = min(parted, key=lambda each: each.parts_at or 0, default=agreements[fullest])
            result.agreement = replace(earliest, recorded_bytes=agreements[fullest].recorded_bytes)
            result.is_estimate |= result.agreement.recorded_bytes is None
        else:
            result.peak_reserved_bytes = self.analysis.accounts.reserved().peak
        if (first := first_lasting_failure(self.plan)) != NONE and (
            result.failed_event is None or first < result.failed_event
        ):
            result.failure = self.analysis.operation("failed", first)
            result.error = "the run ran out of memory here. The models do not repeat that, so it is taken as recorded."
        if not result.failure or result.failed_event in [each.row for each in self.analysis.failures.unrecovered]:
            # The recording has the facts of this failure, and a replay only what follows from them.
            recorded = fold_repeats(out_of_memory.find(self.analysis), self.analysis.identity)
            findings = with_remedies(self.analysis, self._policy.apply(recorded)[0], self.plan)
            findings += [finding for finding in result.findings if finding.kind != "out-of-memory"]
            result.findings = sorted(findings, key=lambda finding: list(Severity).index(finding.severity))

    def _describe(self, result: Result, spec: Spec | None) -> None:
        """What the user must know to take the allocator up, and to trust the answer."""
        cost, notices = result.cost, result.notices
        recorded = [each.spec for device in self.devices.values() for each in device.allocators]
        cost.is_current = spec is None or (bool(recorded) and all(each == spec for each in recorded))
        if spec:
            result.setup, cost.can_adopt = adoption(spec, self.libraries), can_adopt(spec, self.libraries)
            cost.is_native = "rmm" in self.libraries or "import rmm" not in result.setup
        if spec and result.ok and result.room.is_limit and result.peak_reserved_bytes > (result.room.bytes or 0):
            notices.append(f"Under {spec}, the limit counts live bytes alone. The card must hold all that it reserves.")
        if result.ok and self.plan.ends_in_failure:
            notices.append(LATER_NEEDS_UNKNOWN)
        if result.ok and first_lasting_failure(self.plan, beside_requests=True) != NONE:
            notices.append(
                "The run also ran out of memory in a call that is no request to a pool, and is not replayed."
            )
        if spec and any(each.starts_mid_run and not each.is_like(spec) for each in self.devices.values()):
            notices.append(
                "The trace begins mid-run. Other allocators pack its oldest blocks afresh, which flatters them."
            )
        if spec and result.ok and not result.room.bytes and any(each.room.is_vague for each in self.devices.values()):
            notices.append("The trace does not say what refused the request. If the card did, this is no cure.")
        if not self.plan.devices:
            stays = " Its memory is counted as it was recorded." if self.devices else ""
            notices.append(f"The trace has no block that another allocator could serve.{stays}")

    def _refusal(self, layout: Layout, predicted: Outcome, room: Room) -> str:
        """Managed memory never runs out, but a card that must page it can stop responding."""
        if (
            not layout.specs
            or any(spec.base != "managed" for spec in layout.specs)
            or self._oversubscribe
            or room.bytes is None
        ):
            return ""
        free = (layout.card_bytes or room.bytes) - predicted.peak_card_bytes
        if predicted.peak_reserved_bytes <= free:
            return ""
        return (
            f"refused: it needs {format_bytes(predicted.peak_reserved_bytes)} of managed memory, and the card has "
            f"{format_bytes(free)} free. Give --oversubscribe to run it anyway; that can hang a GPU."
        )

    def _meta(self, specs: Sequence[Spec], card: gpu.Card | None) -> Meta:
        meta = self.analysis.trace.meta
        devices = {device.index: device for device in meta.devices}
        for index in self.plan.devices:
            if total := self._device_memory or (card and card.total_bytes):
                devices[index] = replace(meta.device(index), total_bytes=total)
        settings = {key: value for key, value in meta.settings.items() if not key.startswith("replay.")}
        settings |= {"replay.backend": "gpu" if card else "model"}
        if is_one_allocator(specs):
            settings["replay.mr"] = str(specs[0])
        if self._device_memory:
            settings["replay.device_memory"] = exact_bytes(self._device_memory)
        return replace(meta, source="replay", deep=False, devices=list(devices.values()), settings=settings)

    def _findings(self, checked: Analysis, ending: ReplayEnd) -> list[Finding]:
        """The checker's verdict on the replay, in terms of the recording."""
        origin, recorded = checked.events.origin, self.analysis.blocks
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

    def _measure(
        self,
        result: Result,
        checked: Analysis,
        device: int,
        layout: Layout,
        outcomes: dict[int, Outcome],
        last_row: Row,
    ) -> None:
        plan, outcome, table = self.plan, outcomes[device], self.devices[device].requests
        served = (outcome.addresses != 0) & ((table["row"] <= last_row) | (last_row == NONE))
        # The real allocators leave held memory out of their figure.
        is_outside = (layout.owners == NONE) | (result.backend == "gpu")
        result.peak_reserved_bytes = outcome.peak_reserved_bytes
        result.peak_live_bytes = plan.peak_demand(device, Kind.ALLOCATE, served) + plan.peak_demand(
            device, Kind.HOLD, served & ~is_outside
        )
        result.peak_other_bytes = plan.peak_demand(device, Kind.HOLD, served & is_outside)
        if layout.specs and all(any(link.allocator.exactly for link in spec) for spec in layout.specs):
            result.reached_bytes = measure.reached_bytes(checked, device, plan.pool)
        calls, syncs = np.sum([measure.count_calls(each) for each in outcomes.values()], axis=0).tolist()
        result.cost = Cost(int((plan.requests["kind"] == Kind.ALLOCATE).sum()), calls, syncs)
        if all(each.seconds is not None for each in outcomes.values()):
            result.seconds = sum(each.seconds or 0 for each in outcomes.values())
            result.allocator_seconds = sum(each.allocator_seconds or 0 for each in outcomes.values())
