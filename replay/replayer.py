"""Replays a trace under one allocator after another."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Final

from allotrace.analysis import Analysis, Finding, Severity
from allotrace.analysis.findings.finding import fold_repeats
from allotrace.analysis.findings.suppressions import Policy
from allotrace.analysis.rules import out_of_memory
from allotrace.errors import UserError
from allotrace.replay import gpu
from allotrace.replay.backend_choice import Backend, is_one_allocator, size_on_gpu
from allotrace.replay.batch import Batch
from allotrace.replay.failure import first_lasting_failure
from allotrace.replay.layout import Layout
from allotrace.replay.measure import Figures, reached_bytes
from allotrace.replay.plan import Plan
from allotrace.replay.recommend import Cost
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.recording import Recording, Step
from allotrace.replay.remedies import with_remedies
from allotrace.replay.replayed import Pass, Replayed, operation_at
from allotrace.replay.result import Result
from allotrace.replay.room import Room
from allotrace.replay.setup_code import adoption, can_adopt, libraries_of
from allotrace.replay.spec import Spec, exact_bytes, parse_spec
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.events import Rows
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
        by_number: bool = False,
    ) -> None:
        """`policy` names the findings to leave out. With a `room`, an allocator starts empty and has exactly that.

        `trace` may be the last window of a long one that `gather_replay` was given, which only the models can replay.
        Events are then named by number. For a part of a long trace, they are named by row unless `by_number`.
        """
        if device_memory is not None and not 0 < device_memory < 1 << 60:
            raise UserError("the device's memory must be above 0, and a size that a card could have.")
        self._policy, self._room = policy or Policy(), room
        self.analysis = Analysis.of(trace)
        if self.analysis.past.is_whole and self.analysis.trace.numbers is not None and not by_number:
            self.analysis = copy(self.analysis)
            self.analysis.trace = replace(self.analysis.trace, numbers=None)
        self.recording = Recording(self.analysis)
        self._backend = Backend(backend, is_held_whole=self.analysis.trace.numbers is None)
        self._device_memory, self._oversubscribe = device_memory, oversubscribe

    @property
    def plan(self) -> Plan:
        return self.recording.plan

    @property
    def devices(self) -> dict[int, RecordedDevice]:
        return self.recording.devices

    @cached_property
    def libraries(self) -> set[str]:
        return libraries_of(self.analysis)

    def on_card(self, device_memory: int | None) -> "Replayer":
        """The same, asking about a card of another size."""
        other = copy(self)
        other._device_memory = device_memory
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

        def lay_out(device: RecordedDevice, batch: Batch) -> Layout:
            return self._lay_out(device, spec, None if self._device_memory else card, batch)[0]

        # The model runs in any case: it says whether managed memory would be safe on the card.
        held = None if self.recording.is_long else list(self.recording.serve(lay_out))
        report(0.2)

        def steps() -> Iterator[Step]:
            for step in held or self.recording.serve(lay_out):
                window = step.plan.analysis
                done = window.trace.number(len(window.events) - 1) + 1
                report(0.8 if held else 0.2 + 0.65 * done / window.past.event_count)
                yield step

        refusal = ""
        if spec or card or self._device_memory:
            refusal = self._refusal(layouts, rooms, held or self.recording.serve(lay_out))
        jobs = self._run_on_gpu(held[0], rooms, card, timed, report) if held and card and not refusal else {}

        compares = spec is None and not self._device_memory and not refusal
        replayed = Replayed(self.recording, steps, self._meta([], card), refusal, compares)
        checked = replayed.checked(any(map(_has_own_size, layouts.values())))
        course = replayed.whole_pass
        held = None  # the checker needs the room
        fullest = max(course.figures, key=lambda device: course.figures[device].peak_reserved, default=None)
        specs = [(spec or Spec("cuda")).sized(None, 0)] if fullest is None else layouts[fullest].specs
        checked.trace.meta = replace(checked.trace.meta, settings=self._meta(specs, card).settings)
        resolved = " + ".join(dict.fromkeys(map(str, specs or [spec or Spec("cuda")])))
        name = self._recorded_name(fullest) if mr is None else str(mr)
        result = Result(name, resolved, "gpu" if card else "model", checked.trace, notices=notices)
        result.is_refused, result.error, result.failure = bool(refusal), course.ending.error, course.failure
        result.findings, result.is_quiet = self._findings(checked, course), not checked.findings
        if fullest is not None:
            result.room = rooms.get(fullest if course.failed_device is None else course.failed_device, rooms[fullest])
            _measure(result, course.figures, fullest)
            if _has_own_size(layouts[fullest]):
                result.reached_bytes = reached_bytes(checked, fullest, plan.pool)
            result.is_estimate = not card and any(each.base == "async" for each in specs)
        if compares:
            self._check_against_recording(result, course, fullest)
        self._describe(result, spec)
        if confirm:
            gpu.confirm_races(result, plan, jobs, lambda: report(0.95))
        report(1.0)
        return result

    def cost_of(self, spec: Spec) -> Cost | None:
        """The calls of a replay on the models, which is not checked. None if it needs a GPU, or a request fails."""
        if self._backend.choose(spec, self.devices, *self._layouts(spec), self._device_memory, False)[0]:
            return None
        counts = list[tuple[int, int]]()
        for window in self.recording.serve_batches(lambda device, batch: self._lay_out(device, spec, None, batch)[0]):
            if any(len(outcome.failures) for _, outcome in window):
                return None
            counts = [outcome.counts for _, outcome in window]
        cost = Cost(driver_calls=sum(calls for calls, _ in counts), syncs=sum(syncs for _, syncs in counts))
        return self._with_adoption(cost, spec)

    def _run_on_gpu(
        self, step: Step, rooms: dict[int, Room], card: gpu.Card, timed: bool, report: Progress
    ) -> dict[int, gpu.Job]:
        """Puts what the real allocators do in the place of the models' outcomes."""
        jobs = {}
        for done, device in enumerate(self.plan.devices):
            served, share = step.served[device], 0.6 / len(step.served)
            size = size_on_gpu(self.devices[device], served.layout, rooms[device], card, bool(self._device_memory))
            jobs[device] = gpu.Job(self.plan, device, served.layout.specs[0], card, size, self._oversubscribe)
            outcome = jobs[device].run(_part_of(report, 0.2 + share * done, share), timed)
            step.served[device] = served._replace(outcome=outcome)
        return jobs

    def _layouts(self, spec: Spec | None, card: gpu.Card | None = None) -> tuple[dict[int, Layout], dict[int, Room]]:
        pairs = {index: self._lay_out(device, spec, card) for index, device in self.devices.items()}
        return {index: pair[0] for index, pair in pairs.items()}, {index: pair[1] for index, pair in pairs.items()}

    def _lay_out(
        self, device: RecordedDevice, spec: Spec | None, card: gpu.Card | None, batch: Batch | None = None
    ) -> tuple[Layout, Room]:
        def lay_out(room: Room | None) -> tuple[Layout, Room]:
            return device.under(spec, room, not self._room, batch) if spec else device.as_recorded(room, batch)

        layout, room = lay_out(
            self._room or (device.room.of_size(self._device_memory) if self._device_memory else None)
        )
        if card and not room.is_limit and card.free_bytes < (room.bytes or 1 << 62):
            return lay_out(Room(card.free_bytes, f"what {card.name} has free"))
        return layout, room

    def _recorded_name(self, device: int | None) -> str:
        allocators = [] if device is None else self.devices[device].allocators
        return " + ".join(dict.fromkeys(str(each.spec) for each in allocators)) or "cuda"

    def _check_against_recording(self, result: Result, course: Pass, fullest: int | None) -> None:
        analysis, comparisons = self.analysis, course.comparisons.items()
        agreements = {device: each.agreement(course.figures[device].peak_reserved) for device, each in comparisons}
        if fullest is not None:
            parted = [each for each in agreements.values() if each.parts_at is not None]
            earliest = min(parted, key=lambda each: each.parts_at or 0, default=agreements[fullest])
            result.agreement = replace(earliest, recorded_bytes=agreements[fullest].recorded_bytes)
            result.is_estimate |= result.agreement.recorded_bytes is None
        else:
            result.peak_reserved_bytes = self.analysis.accounts.reserved().peak
        if (first := first_lasting_failure(self.plan)) != NONE and (
            result.failed_event is None or analysis.trace.number(first) < result.failed_event
        ):
            result.failure = operation_at(analysis, first)
            result.error = "the run ran out of memory here. The models do not repeat that, so it is taken as recorded."
        lasting = [analysis.trace.number(each.row) for each in analysis.failures.unrecovered]
        if not result.failure or result.failed_event in lasting:
            # The recording has the facts of this failure, and a replay only what follows from them.
            recorded = fold_repeats(out_of_memory.find(self.analysis), self.analysis.identity)
            findings = list(map(analysis.numbered, with_remedies(analysis, self._policy.apply(recorded)[0], self.plan)))
            findings += [finding for finding in result.findings if finding.kind != "out-of-memory"]
            result.findings = sorted(findings, key=lambda finding: list(Severity).index(finding.severity))

    def _with_adoption(self, cost: Cost, spec: Spec | None) -> Cost:
        recorded = [each.spec for device in self.devices.values() for each in device.allocators]
        cost.is_current = spec is None or (bool(recorded) and all(each == spec for each in recorded))
        if spec:
            cost.can_adopt = can_adopt(spec, self.libraries)
            cost.is_native = "rmm" in self.libraries or "import rmm" not in adoption(spec, self.libraries)
        return cost

    def _describe(self, result: Result, spec: Spec | None) -> None:
        """What the user must know to take the allocator up, and to trust the answer."""
        notices, result.cost = result.notices, self._with_adoption(result.cost, spec)
        if spec:
            result.setup = adoption(spec, self.libraries)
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

    def _refusal(self, layouts: dict[int, Layout], rooms: dict[int, Room], steps: Iterable[Step]) -> str:
        """Managed memory never runs out, but a card that must page it can stop responding."""
        cards = {
            device: layout.card_bytes or room
            for device, layout in layouts.items()
            if layout.specs and all(spec.base == "managed" for spec in layout.specs)
            if (room := rooms[device].bytes) is not None and not self._oversubscribe
        }
        last = deque(steps, maxlen=1)[0].served if cards else {}
        for device, card in cards.items():
            predicted = last[device].modelled
            if predicted.peak_reserved_bytes > (free := card - predicted.peak_card_bytes):
                return (
                    f"refused: it needs {format_bytes(predicted.peak_reserved_bytes)} of managed memory, and the card "
                    f"has {format_bytes(free)} free. Give --oversubscribe to run it anyway; that can hang a GPU."
                )
        return ""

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
        return replace(
            meta, source="replay", deep=False, kernels=False, devices=list(devices.values()), settings=settings
        )

    def _findings(self, checked: Analysis, course: Pass) -> list[Finding]:
        """The checker's verdict on the replay, in terms of the recording."""
        origin, findings = checked.events.origin, []
        for finding in self._policy.apply(checked.findings)[0]:
            if course.is_cut_short and finding.kind == "leak" and finding.severity == Severity.NOTE:
                continue
            if (
                finding.kind == "out-of-memory"
                and course.failure
                and origin[finding.ops[0].event] == course.failure.event
            ):
                finding = course.ending.explain(finding)
            wait = finding.missing_wait
            findings.append(
                replace(
                    finding,
                    ops=tuple(replace(op, event=Row(origin[op.event])) for op in finding.ops),
                    blocks=self._recorded_blocks(origin[checked.blocks.alloc[list(finding.blocks)]]),
                    missing_wait=wait and (Row(origin[wait[0]]), Row(origin[wait[1]])),
                )
            )
        return findings

    def _recorded_blocks(self, numbers: Rows) -> tuple[BlockId, ...]:
        """Those that these events allocated. The last window of a long trace lacks most, so it gives none."""
        recorded, rows = self.analysis.blocks, self.plan.rows_of([] if self.recording.is_long else numbers.tolist())
        pairs = zip(recorded.target[rows].tolist(), rows.tolist(), strict=True)
        return tuple(dict.fromkeys(BlockId(b) for b, row in pairs if b != NONE and recorded.alloc[b] == row))


def _has_own_size(layout: Layout) -> bool:
    return bool(layout.specs) and all(any(link.allocator.exactly for link in spec) for spec in layout.specs)


def _measure(result: Result, figures: dict[int, Figures], fullest: int) -> None:
    own, every = figures[fullest], figures.values()
    result.peak_reserved_bytes = own.peak_reserved
    result.peak_live_bytes = own.peak_allocated + own.peak_held_inside
    result.peak_other_bytes = own.peak_held_outside
    calls, syncs = sum(each.driver_calls for each in every), sum(each.syncs for each in every)
    result.cost = Cost(sum(each.allocations for each in every), calls, syncs)
    if all(each.seconds is not None for each in every):
        result.seconds = sum(each.seconds or 0 for each in every)
        result.allocator_seconds = sum(each.allocator_seconds or 0 for each in every)
