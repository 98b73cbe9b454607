"""Findings as text, in the manner of a compiler's errors."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Final

from rich.text import Text

from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory.leaks import LEFT_AT_EXIT
from allotrace.analysis.model.call_sites import is_cuda_itself, is_plumbing, library_of, own_frames
from allotrace.analysis.model.opaque_blocks import UNCHECKED
from allotrace.terminal import plural, printable
from allotrace.trace.stacks import Frame, Stack

STYLES: Final = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
SHOWN_FRAMES: Final = 3


def render_report(
    findings: Sequence[Finding], limits: Sequence[str] = (), suppressed: int = 0, all_frames: bool = False
) -> Text:
    """Whose tensors went unchecked, the findings, what else could not be checked, and a closing count."""
    count = Text(tally(findings) + (f" ({suppressed:,} suppressed)" if suppressed else ""), "bold")
    opening = [Text(printable(limit), STYLES[Severity.WARNING]) for limit in limits if UNCHECKED in limit]
    is_folded = [not all_frames and f.kind == "leak" and f.message.endswith(LEFT_AT_EXIT) for f in findings]
    folded = [_headline(finding) for finding in compress(findings, is_folded)]
    whole = [render_finding(f, all_frames) for f, is_short in zip(findings, is_folded, strict=True) if not is_short]
    unseen = [Text(printable(limit), "dim") for limit in limits if UNCHECKED not in limit]
    return Text("\n\n").join([*opening, *whole, Text("\n").join([*folded, *unseen, count])])


def _headline(finding: Finding) -> Text:
    times = f" ({finding.count:,} times)" if finding.count > 1 else ""
    head = f"{finding.severity}[{finding.kind}]"
    return Text.assemble((head, STYLES[finding.severity]), (f": {printable(finding.message)}", "bold"), times)


def render_finding(finding: Finding, all_frames: bool = False) -> Text:
    lines = [_headline(finding)]
    for op in finding.ops:
        event = f"  [event {op.event}]"
        lines.append(Text.assemble((f"  {op.role}: ", "bold blue"), printable(op.description), (event, "dim")))
        lines.extend(_stack_lines(op.stack, dict(zip(op.stack, op.source, strict=False)), all_frames))
    lines.extend(Text(f"  {printable(detail)}") for detail in finding.details)
    if finding.fix:
        lines.append(Text.assemble(("  fix: ", "bold green"), printable(finding.fix)))
    return Text("\n").join(lines)


def tally(findings: Sequence[Finding]) -> str:
    """`1 error, 2 notes`, or `no findings`."""
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(plural(counts[severity], severity) for severity in Severity if counts[severity]) or "no findings"


def _stack_lines(stack: Stack, sources: dict[Frame, str], all_frames: bool) -> Iterator[Text]:
    named = [frame for frame in stack if not is_cuda_itself(frame)]
    wanted = own_frames(stack) or [frame for frame in named if frame.line] or _past_plumbing(named)
    shown = stack if all_frames else wanted[:SHOWN_FRAMES]
    if shown and (inner := [f for f in stack[: stack.index(shown[0])] if not is_cuda_itself(f)]):
        libraries = ", ".join(dict.fromkeys(map(library_of, inner)))
        yield Text(printable(f"      ({plural(len(inner), 'frame')} in {libraries})"), "dim")
    for frame in shown:
        yield Text.assemble("      ", (printable(_location(frame)), "cyan"), printable(f" in {frame.function[:160]}"))
        if source := sources.get(frame):
            yield Text(f"        {printable(source[:200].expandtabs(4))}")


def _past_plumbing(frames: list[Frame]) -> list[Frame]:
    """An allocator's own frames say nothing of why it was called."""
    return [frame for frame in frames if not is_plumbing(frame)] or frames


def _location(frame: Frame) -> str:
    file = frame.file.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{file}:{frame.line}" if frame.line > 0 else file
