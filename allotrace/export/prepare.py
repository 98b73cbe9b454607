"""Turns an analysis into the input of each writer in this package."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.part import is_blank
from allotrace.export.perfetto import Counter, Instant, Span, Timeline
from allotrace.export.rmm_log import write_rmm_log
from allotrace.trace.arrow.schema import COUNT_COLUMN
from allotrace.trace.arrow.writer import to_table
from allotrace.trace.schema import NONE, Flag

_PER_THREAD_HANDLE = 2


def timeline_of(analysis: Analysis, name: str, offset: int) -> Timeline:
    trace, accounts, marks = analysis.trace, analysis.accounts, analysis.accounts.marks

    def counters() -> Iterator[Counter]:
        for device in [*accounts.devices, HOST]:
            place = "pinned host" if device == HOST else f"device {device}"
            for what, curve in (("live", accounts.live(device)), ("reserved", accounts.reserved(device))):
                yield Counter(f"{place} {what}", curve.rows, curve.bytes)

    site_names = {site: accounts.site_name(site) for site in np.unique(analysis.sites.site).tolist()}
    spans = zip(map(marks.name, range(len(marks))), marks.begin.tolist(), marks.end.tolist(), strict=True)
    findings = [
        Instant(f"{f.severity}: {f.kind}", f.ops[0].event, {"message": f.message, "fix": f.fix, "count": f.count})
        for f in analysis.findings
        if f.ops
    ]
    kernels, sites = list(map(kernel_name, trace.labels)), [site_names[site] for site in analysis.sites.site.tolist()]
    return Timeline(trace, name, offset, kernels, sites, list(counters()), map(Span._make, spans), findings)


def event_table(analysis: Analysis) -> pa.Table:
    """The trace's columns, with each row's number and call site in place of its frames."""
    table = to_table(analysis.trace).drop_columns(["frames", COUNT_COLUMN])
    table = table.add_column(0, "event", pa.array(np.arange(len(table), dtype=np.int32)))
    frames, site = analysis.trace.stacks.frames, analysis.sites.site[analysis.events.stack]
    sites = pa.array(site, mask=site == NONE)
    for name in ("file", "line", "function"):
        values = [getattr(frame, name) for frame in frames]
        column = pa.array(values, pa.int32()) if name == "line" else pa.array(values, pa.string()).dictionary_encode()
        table = table.append_column(name, column.take(sites))
    return table.filter(~is_blank(analysis.events)) if analysis.trace.meta.first_event else table


def write_device_log(analysis: Analysis, device: int, file: BinaryIO) -> None:
    """The program's own blocks on one device, as a logging adaptor above every pool would have seen them."""
    blocks, accounts = analysis.blocks, analysis.accounts
    ours = np.flatnonzero(accounts.is_programs & (accounts.place == device))
    failed = analysis.failures.seen_on(device)
    write_rmm_log(analysis.trace, blocks.alloc[ours], blocks.free[ours], failed, stream_handles(analysis), file)


def stream_handles(analysis: Analysis) -> dict[int, int]:
    """The handle that the program knew each stream by. The default stream, whose handle is 0, is left out."""
    return {
        number: _PER_THREAD_HANDLE if Flag.PER_THREAD in stream.flags else stream.handle
        for number, stream in analysis.streams.items()
        if Flag.LEGACY not in stream.flags
    }
