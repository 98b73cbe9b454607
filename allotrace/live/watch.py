"""Keeps the status of each process of a run up to date."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Final

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.suppressions import Policy
from allotrace.analysis.memory.room import CardReadings
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.long_trace import WINDOW_EVENTS
from allotrace.analysis.windows.opening import open_analysis
from allotrace.errors import TraceError
from allotrace.live.growth import SECOND, Growth
from allotrace.live.live_analysis import LiveAnalysis
from allotrace.live.status import DeviceStatus, Status, device_status
from allotrace.trace.discovery import Process, Run, find_run
from allotrace.trace.journal.follower import Follower
from allotrace.trace.journal.recovery import shown_name
from allotrace.trace.trace import Trace

DISCOVERY_SECONDS: Final = 3.0
DROPPED: Final = "The size cap dropped events before they were read, so figures and findings start again from there."


class _Running:
    def __init__(self, process: Process) -> None:
        self.status, self._follower = Status(process.name, is_running=True), Follower(process.path)
        self._begin(0)

    def _begin(self, drops: int) -> None:
        self._analysis, self._drops, self._started = LiveAnalysis(), drops, 0
        self._growth: dict[int, Growth] = {}
        self._rooms: dict[int, int] = {}

    def refresh(self) -> None:
        follower, pieces = self._follower, list[Trace]()
        for piece in follower.poll():
            if follower.drops != self._drops:
                self._begin(follower.drops)
                pieces.clear()
            if sum(map(len, pieces)) >= WINDOW_EVENTS:
                self._add(pieces, is_last=False)
            pieces.append(piece)
        if follower.has_ended and (pieces or self._analysis.event_count):
            self._add([*pieces, follower.head], is_last=True)
        elif pieces:
            self._add(pieces, is_last=False)
        # Events are read a moment after they happen, so only an earlier second is known to have been idle.
        for growth in self._growth.values():
            growth.wait_until((time.time_ns() - self._started) // SECOND - 2)
        devices = [
            each._replace(rise=None if follower.has_ended else self._growth[each.device].rise)
            for each in self.status.devices
        ]
        self.status = replace(self.status, is_running=not follower.has_ended, devices=devices)

    def _add(self, pieces: list[Trace], *, is_last: bool) -> None:
        self._analysis.add(pieces, self._look, self._follower.late_facts, is_last=is_last)
        self.status = replace(self.status, events=self._analysis.event_count, findings=self._analysis.findings)
        pieces.clear()

    def _look(self, window: Analysis) -> None:
        trace, is_last = window.trace, window.past.is_last
        self._started = trace.meta.started
        devices = [self._device(window, device) for device in window.accounts.devices]
        notices = [*[DROPPED] * bool(self._drops), *(window.limits if is_last else window.unchecked_pools)]
        self.status = replace(self.status, devices=devices, notices=notices, is_at_peak=is_last)

    def _device(self, window: Analysis, device: int) -> DeviceStatus:
        self._growth.setdefault(device, Growth(device)).add(window)
        readings = CardReadings(window, device)
        if len(readings.rows) and readings.rows[-1] >= window.past.first_new:
            self._rooms[device] = int(readings.room[-1])
        return device_status(window, device, self._rooms.get(device, readings.total), at_peak=window.past.is_last)


def _finished(process: Process) -> Status:
    with open_analysis(process.path, gather_findings) as analysis:
        devices = [device_status(analysis, device, 0, at_peak=True) for device in analysis.accounts.devices]
        findings = [analysis.numbered(finding) for finding in analysis.findings]
        events = analysis.past.event_count
        return Status(process.name, False, events, devices, findings, analysis.limits, is_at_peak=True)


class Watch:
    """A folder is searched again now and then, for processes that began later."""

    def __init__(self, path: Path, run: Run, policy: Policy) -> None:
        self._path, self._run, self._policy, self._searched = path, run, policy, time.monotonic()
        self._processes: dict[object, _Running | Status] = {}

    def refresh(self) -> list[Status]:
        if self._path.is_dir() and time.monotonic() - self._searched > DISCOVERY_SECONDS:
            with suppress(TraceError):  # the program may have cleared its folder
                self._run = find_run(self._path)
            self._searched = time.monotonic()
        known, self._processes, statuses = self._processes, {}, []
        for process in self._run.processes:
            # A journal becomes a trace of another name, and a name changes when another process takes it too.
            key = process.started or process.path
            self._processes[key] = each = self._refreshed(process, known.get(key))
            status = each if isinstance(each, Status) else each.status
            name = shown_name(process.path) if process.name == process.path.name else process.name
            statuses.append(replace(status, name=name, findings=self._policy.apply(status.findings)[0]))
        return statuses + [Status("", problem=problem) for problem in self._run.problems]

    def _refreshed(self, process: Process, known: _Running | Status | None) -> _Running | Status:
        try:
            if known is None or (isinstance(known, Status) and known.problem):
                known = _Running(process) if process.path.suffix == ".journal" else _finished(process)
            if isinstance(known, Status):
                return known
            known.refresh()
            return known if known.status.is_running else known.status
        except TraceError as error:
            return Status(process.name, problem=str(error))
