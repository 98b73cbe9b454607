"""Turns an analysis into the input of each writer in this package."""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.past import last_of_each
from allotrace.export.perfetto import Counter, Instant, Span, Timeline, call_rows
from allotrace.export.rmm_log import write_rmm_log
from allotrace.export.tables import event_table as event_table
from allotrace.trace.events import Rows
from allotrace.trace.schema import Flag

_PER_THREAD_HANDLE = 2


def timeline_of(analysis: Analysis, name: str, offset: int) -> Timeline:
    """Of a trace that is held whole."""
    return replace(_window_timeline(analysis, name, offset), findings=_instants(analysis))


def timelines_of(analysis: Analysis, name: str, offset: int) -> Iterator[Timeline]:
    """One for each window of a trace, and then one with its findings."""
    for window in analysis.windows():
        yield replace(_window_timeline(window, name, offset), goes_on=True)
    yield Timeline(analysis.trace, name, offset, [], [], [], (), _instants(analysis), np.zeros(0, np.intp))


def _instants(analysis: Analysis) -> list[Instant]:
    return [
        Instant(f"{f.severity}: {f.kind}", f.ops[0].event, {"message": f.message, "fix": f.fix, "count": f.count})
        for f in analysis.findings
        if f.ops
    ]


def _window_timeline(analysis: Analysis, name: str, offset: int) -> Timeline:
    trace, accounts, marks, past = analysis.trace, analysis.accounts, analysis.accounts.marks, analysis.past

    def counters() -> Iterator[Counter]:
        for device in [*accounts.devices, HOST]:
            place = "pinned host" if device == HOST else f"device {device}"
            for what, curve in (("live", accounts.live(device)), ("reserved", accounts.reserved(device))):
                is_new = curve.rows >= past.first_new
                yield Counter(f"{place} {what}", curve.rows[is_new], curve.bytes[is_new])

    ended = np.flatnonzero((marks.end >= past.first_new) & (~marks.is_open | past.is_last)).tolist()
    first_id = past.tally("exported ranges", len(ended)) - len(ended)
    spans = [
        Span(marks.name(mark), int(marks.begin[mark]), int(marks.end[mark]), number)
        for number, mark in enumerate(ended, first_id)
    ]
    site_names = {site: accounts.site_name(site) for site in np.unique(analysis.sites.site).tolist()}
    kernels, sites = list(map(kernel_name, trace.labels)), [site_names[site] for site in analysis.sites.site.tolist()]
    return Timeline(trace, name, offset, kernels, sites, list(counters()), spans, [], _calls_to_show(analysis))


def _calls_to_show(analysis: Analysis) -> Rows:
    """A slice ends by its thread's next call, so each thread's last one waits for a later window."""
    past, trace, rows = analysis.past, analysis.trace, call_rows(analysis.events)
    rows = rows[(rows >= past.first_new) | np.isin(trace.numbers_of(rows), past.shown("exported calls"))]
    if past.is_last:
        return rows
    past.keep(waiting := last_of_each(rows, analysis.events.thread[rows]))
    past.show("exported calls", *trace.numbers_of(waiting).tolist())
    return rows[~np.isin(rows, waiting)]


def write_device_log(analysis: Analysis, device: int, file: BinaryIO) -> None:
    """The program's own blocks on one device, as a logging adaptor above every pool would have seen them."""
    failed = analysis.trace.numbers_of(analysis.failures.seen_on(device))
    for window in analysis.windows():
        blocks, accounts, trace = window.blocks, window.accounts, window.trace
        ours = np.flatnonzero(accounts.is_programs & (accounts.place == device))
        rows = trace.rows_from(failed)
        lives = blocks.alloc[ours], blocks.free[ours], rows[rows < len(trace)]
        write_rmm_log(trace, *lives, stream_handles(window), file, window.past.first_new)


def stream_handles(analysis: Analysis) -> dict[int, int]:
    """The handle that the program knew each stream by. The default stream, whose handle is 0, is left out."""
    return {
        number: _PER_THREAD_HANDLE if Flag.PER_THREAD in stream.flags else stream.handle
        for number, stream in analysis.streams.items()
        if Flag.LEGACY not in stream.flags
    }
