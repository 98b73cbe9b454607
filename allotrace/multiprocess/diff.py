"""What changed between two runs of a program whose source may have been edited in between."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import Any, Final, NamedTuple

from allotrace.analysis.findings.finding import Finding
from allotrace.analysis.model.call_sites import users_frames
from allotrace.compat import Self
from allotrace.multiprocess.peaks import Estimate, Peaks, holders_at_peak
from allotrace.multiprocess.process_summary import Holder, Site
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.multiprocess.saved_summary import SavedSummary
from allotrace.trace.stacks import Frame

UNLISTED: Final = "(sites that the summary does not list)"


class SiteChange(NamedTuple):
    name: str
    before: int
    after: int
    frame: Frame | None  # in the later run, if it has the site
    source: str = ""  # the line there


Side = RunSummary | SavedSummary


@dataclass(frozen=True)
class _Sites:
    holders: list[Holder]  # of each process at its own peak
    sites: dict[Frame, Site]
    unlisted: int = 0  # the bytes of the sites that a saved summary leaves out

    @classmethod
    def of(cls, run: Side, only_holders: bool) -> Self:
        """A saved summary knows only the sites that held memory at the peak, so the other side must be seen so too."""
        if isinstance(run, SavedSummary):
            return cls(run.holders, _holding_sites(run.holders), run.unlisted_bytes)
        holders = holders_at_peak(run)
        if only_holders:
            return cls(holders, _holding_sites(holders))
        summaries = [digest for card in run.cards[:1] for digest in run.summaries if digest.name in card.users]
        return cls(holders, {frame: site for digest in reversed(summaries) for frame, site in digest.sites.items()})


def _holding_sites(holders: list[Holder]) -> dict[Frame, Site]:
    return {holder.frame: Site(holder.name, holder.bytes) for holder in holders if holder.frame}


@dataclass(frozen=True)
class Difference:
    before: int  # the peak of live bytes
    after: int
    sites: list[SiteChange]  # those whose share of the peak changed, most first
    new: list[Finding]
    fixed: list[Finding]
    unchanged: list[Finding]
    reserved_before: Estimate | None = None  # the peak of reserved bytes; None when unknown
    reserved_after: Estimate | None = None
    uncompared: list[Finding] | None = None  # the later run's findings, when one side is a summary and has none

    def to_json(self) -> dict[str, Any]:
        reserved = {"before": self.reserved_before, "after": self.reserved_after}
        findings = {key: getattr(self, key) or [] for key in ("new", "fixed", "unchanged", "uncompared")}
        return {
            "peak_live_bytes": {"before": self.before, "after": self.after},
            "peak_reserved_bytes": {when: size.exact if size else None for when, size in reserved.items()},
            "sites": [{"name": site.name, "before": site.before, "after": site.after} for site in self.sites],
            **{key: [finding.to_json() for finding in some] for key, some in findings.items()},
        }


def difference(before: Side, after: Side, had: Sequence[Finding], has: Sequence[Finding]) -> Difference:
    """`had` and `has` are the two runs' findings. Sites are those of the processes on each run's fullest card."""
    is_saved = isinstance(before, SavedSummary) or isinstance(after, SavedSummary)
    old, new = (run.peaks if isinstance(run, SavedSummary) else Peaks.of(run) for run in (before, after))
    sites = _site_changes(_Sites.of(before, is_saved), _Sites.of(after, is_saved))
    findings = ([], [], []) if is_saved else _match_findings(had, has)
    return Difference(old.live, new.live, sites, *findings, old.reserved, new.reserved, list(has) if is_saved else None)


def _match_findings(
    had: Sequence[Finding], has: Sequence[Finding]
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """The new, the fixed and the unchanged."""
    fixed, new, unchanged = list(had), list(has), []
    for identity in (_at_the_same_lines, _in_the_same_functions):
        for finding in list(new):
            if earlier := _counterpart(finding, fixed, identity):
                fixed.remove(earlier)
                # One that has grown worse is still news.
                if earlier.severity.is_at_least(finding.severity):
                    new.remove(finding)
                    unchanged.append(finding)
    return new, fixed, unchanged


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
    for side, run in enumerate((before, after)):
        if run.unlisted:
            # A site that the summary does not list may have held anything up to the smallest that it does.
            smallest = min((holder.bytes for holder in run.holders), default=run.unlisted)
            for key in [key for key, size in sizes.items() if not size[side] and size[1 - side] <= smallest]:
                size = sizes.pop(key)[1 - side]
                sizes[UNLISTED][1 - side] += size
            sizes[UNLISTED][side] += run.unlisted
            shown[UNLISTED] = UNLISTED, None
    changes = [SiteChange(shown[key][0], old, new, shown[key][1]) for key, (old, new) in sizes.items() if old != new]
    changes = [each._replace(source=after.sites[each.frame].source) if each.frame else each for each in changes]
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
