"""A run's status as text, for `top` and for `top --once`."""

from collections.abc import Iterator
from typing import Final

from rich.text import Text

from allotrace.analysis.findings.finding import Severity
from allotrace.live.status import DeviceStatus, Share, Status
from allotrace.report.text.findings import render_report, tally
from allotrace.report.text.summary import duration
from allotrace.report.text.tables import heading, paragraphs, table
from allotrace.terminal import plural, printable
from allotrace.units import format_bytes

COLUMNS: Final = ("process", "state", "events", "device", "live", "reserved", "peak", "growth", "full in", "findings")
ALIGNMENTS: Final = "<<>>>>>>><"
DETAILED: Final = 3
"""`--once` gives the details of so many processes."""


def urgency(status: Status) -> tuple[int, float, int]:
    """The worst sorts first."""
    alarms = [
        list(Severity).index(finding.severity) for finding in status.findings if finding.severity != Severity.NOTE
    ]
    soonest = min((each.seconds_to_full for each in status.devices if each.seconds_to_full is not None), default=1e30)
    return min(alarms, default=len(Severity)), soonest, -max((each.peak for each in status.devices), default=0)


def rows_of(status: Status) -> list[list[str]]:
    """One for each of its devices."""
    state = "unreadable" if status.problem else "running" if status.is_running else "ended"
    rows = [_figures(device) for device in status.devices] or [[""] * 6]
    findings = "" if status.problem else tally(status.findings)
    return [
        [status.name, state, f"{status.events:,}", *rows[0], findings],
        *(["", "", "", *row, ""] for row in rows[1:]),
    ]


def _figures(device: DeviceStatus) -> list[str]:
    growth = f"+{format_bytes(max(round(device.rise.bytes_a_second), 1))}/s" if device.rise else ""
    full = "" if device.seconds_to_full is None else duration(round(device.seconds_to_full * 1e9))
    return [str(device.device), *map(format_bytes, (device.live, device.reserved, device.peak)), growth, full]


def render_details(status: Status, top: int) -> Text:
    if status.problem:
        return Text(printable(status.problem), "yellow")
    sections = [section for device in status.devices for section in _device_sections(status, device, top)]
    return paragraphs([*sections, [render_report(status.findings, status.notices)]])


def _device_sections(status: Status, device: DeviceStatus, top: int) -> Iterator[list[Text]]:
    title = "The peak" if status.is_at_peak else "Live now"
    title += f" on device {device.device}" if len(status.devices) > 1 else ""
    when = f", {device.when}" if device.when else ""
    if device.roles:
        yield [heading(f"{title} by role{when}"), *_shares(device.roles, len(device.roles))]
    if device.sites:
        yield [heading(f"{title} by call site{'' if device.roles else when}"), *_shares(device.sites, top)]
    if device.rise and device.rise.sites:
        rows = [[f"+{format_bytes(size)}", name] for name, size in device.rise.sites[:top]]
        yield [heading(f"Grown in the last {duration(device.rise.seconds * 10**9)}"), *table(rows, "><")]


def _shares(shares: list[Share], top: int) -> list[Text]:
    total, rest = sum(size for _, size, _ in shares) or 1, shares[top:]
    if rest:
        shares = [
            *shares[:top],
            (f"({len(rest):,} more)", sum(each[1] for each in rest), sum(each[2] for each in rest)),
        ]
    rows = [[format_bytes(size), f"{size / total:.0%}", plural(count, "block"), name] for name, size, count in shares]
    return table(rows, ">>><")


def render_once(statuses: list[Status], top: int) -> Text:
    sections = [table([COLUMNS, *(row for status in statuses for row in rows_of(status))], ALIGNMENTS, 0)]
    worst = sorted(statuses, key=urgency)
    for status in [*worst[:DETAILED], *(each for each in worst[DETAILED:] if each.problem)]:
        sections += [
            [Text(printable(status.name), "bold underline")] * (len(statuses) > 1),
            [render_details(status, top)],
        ]
    if len(statuses) > DETAILED:
        sections.append([Text(f"The details are those of the worst {DETAILED}. Name a trace to see its own.", "dim")])
    return paragraphs(sections)
