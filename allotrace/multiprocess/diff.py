"""What changed between two runs of a program whose source may have been edited in between."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from allotrace.analysis.findings.finding import Finding
from allotrace.analysis.model.call_sites import users_frames
from allotrace.multiprocess.process_summary import Holder, Site
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.trace.stacks import Frame


class SiteChange(NamedTuple):
    name: str
    before: int
    after: int
    frame: Frame | None  # in the later run, if it has the site


@dataclass(frozen=True)
class _Sites:
    holders: list[Holder]  # of each process at its own peak
    sites: dict[Frame, Site]

    @classmethod
    def of(cls, run: RunSummary) -> Self:
        summaries = [digest for card in run.cards[:1] for digest in run.summaries if digest.name in card.users]
        holders = [holder for digest in summaries for holder in digest.holders["site"]]
        return cls(holders, {frame: site for digest in reversed(summaries) for frame, site in digest.sites.items()})


@dataclass(frozen=True)
class Difference:
    before: int  # the peak of live bytes
    after: int
    sites: list[SiteChange]  # those whose share of the peak changed, most first
    new: list[Finding]
    fixed: list[Finding]
    unchanged: list[Finding]

    def to_json(self) -> dict[str, Any]:
        return {
            "peak_live_bytes": {"before": self.before, "after": self.after},
            "sites": [{"name": site.name, "before": site.before, "after": site.after} for site in self.sites],
            **{key: [finding.to_json() for finding in getattr(self, key)] for key in ("new", "fixed", "unchanged")},
        }


def difference(before: RunSummary, after: RunSummary, had: Sequence[Finding], has: Sequence[Finding]) -> Difference:
    """`had` and `has` are the two runs' findings. Sites are those of the processes on each run's fullest card."""
    fixed, new, unchanged = list(had), list(has), []
    for identity in (_at_the_same_lines, _in_the_same_functions):
        for finding in list(new):
            if earlier := _counterpart(finding, fixed, identity):
                fixed.remove(earlier)
                # One that has grown worse is still news.
                if earlier.severity.is_at_least(finding.severity):
                    new.remove(finding)
                    unchanged.append(finding)
    peaks = before.totals.peak_live_bytes, after.totals.peak_live_bytes
    return Difference(*peaks, _site_changes(_Sites.of(before), _Sites.of(after)), new, fixed, unchanged)


def _counterpart(finding: Finding, among: list[Finding], identity: Callable[[Finding], object]) -> Finding | None:
    wanted = identity(finding)
    return next((other for other in among if identity(other) == wanted), None)


def _function(frame: Frame) -> tuple[str, str]:
    """Not the folder: two checkouts, or two CI jobs, lie in different ones."""
    return PurePosixPath(frame.file).name, frame.function


def _at_the_same_lines(finding: Finding) -> object:
    lines = [[(_function(frame), frame.line) for frame in users_frames(op.stack)[:1]] for op in finding.ops[:2]]
    return finding.kind, finding.cause, lines


def _in_the_same_functions(finding: Finding) -> object:
    """The calls must be the same too, but not their sizes or streams."""
    calls = [re.split(r" of \d| on |,| \(failed", op.description)[0] for op in finding.ops[:2]]
    functions = [[_function(frame) for frame in users_frames(op.stack)[:1]] for op in finding.ops[:2]]
    return finding.kind, finding.cause, calls, functions


def _site_changes(before: _Sites, after: _Sites) -> list[SiteChange]:
    moved = _moved_sites(before, after)
    sizes: defaultdict[object, list[int]] = defaultdict(lambda: [0, 0])
    shown: dict[object, tuple[str, Frame | None]] = {}
    for side, run in enumerate((before, after)):
        for holder in run.holders:
            key: object = holder.name
            if holder.frame in run.sites and holder.frame.line > 0:
                frame = holder.frame if side else moved.get(holder.frame)
                key = frame or (holder.frame,)
                gone = f"{holder.name} (only before)"
                shown[key] = (after.sites[frame].name, frame) if frame else (gone, None)
            shown.setdefault(key, (holder.name, None))
            sizes[key][side] += holder.bytes
    changes = [SiteChange(shown[key][0], old, new, shown[key][1]) for key, (old, new) in sizes.items() if old != new]
    return sorted(changes, key=lambda change: -abs(change.after - change.before))


def _moved_sites(before: _Sites, after: _Sites) -> dict[Frame, Frame]:
    """Where each site is now. A function's sites are lined up in order, by the size that each first asked for."""
    functions: defaultdict[object, tuple[list[Frame], list[Frame]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((before, after)):
        for frame in sorted(run.sites, key=lambda frame: (frame.line, frame.file)):
            functions[_function(frame)][side].append(frame)
    moved: dict[Frame, Frame] = {}
    for old, new in functions.values():
        if [frame.line for frame in old] == [frame.line for frame in new]:
            moved.update(zip(old, new, strict=True))
            continue
        sizes = [before.sites[frame].first_size for frame in old], [after.sites[frame].first_size for frame in new]
        for _, start, stop, new_start, new_stop in SequenceMatcher(None, *sizes, autojunk=False).get_opcodes():
            olds, news = old[start:stop], new[new_start:new_stop]
            if len(olds) == len(news):
                moved.update(zip(olds, news, strict=True))
            else:
                by_line = {frame.line: frame for frame in news}
                moved.update((frame, by_line[frame.line]) for frame in olds if frame.line in by_line)
    return moved
