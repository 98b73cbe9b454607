"""What was live at one moment, as sections of `allotrace summary`."""

from collections.abc import Iterator
from itertools import chain
from typing import Final

import numpy as np
from rich.text import Text

from allotrace.analysis.memory.groupings import NOUNS, UNNAMED
from allotrace.analysis.memory.moments import Moment
from allotrace.analysis.memory.savings import savings
from allotrace.analysis.model.accounting import Group
from allotrace.analysis.model.call_sites import NO_STACK, OLDER
from allotrace.analysis.model.roles import Role
from allotrace.report.text.tables import heading, table
from allotrace.terminal import plural, printable
from allotrace.trace.schema import Flag
from allotrace.units import format_bytes

LARGEST: Final = 3
"""Parts of a role that are named beside it."""


def roles_section(moment: Moment, title: str) -> Iterator[Text]:
    analysis, rows = moment.analysis, []
    for group in moment.by("role"):
        parts = analysis.accounts.by_name(group.blocks, analysis.roles.detail.take(group.blocks))
        named = [f"{part.name} {format_bytes(part.bytes)}" for part in parts if part.name][:LARGEST]
        rows.append([*_figures(group, moment), group.name, ", ".join(named)])
    yield heading(f"{title} by role")
    yield from table(rows, ">>><<")
    made = analysis.blocks.alloc[moment.blocks]
    if not analysis.roles.are_recorded and analysis.steps.count:
        yield Text("  This trace has no record of tensors, so these are judged from stacks and lifetimes.", "dim")
    elif analysis.steps.count and analysis.trace.meta.is_cut and analysis.events.has(Flag.IMPLICIT, made).any():
        lost = "activation" if len(analysis.trace.table("roles")) else "activation or a gradient"
        yield Text(f"  A block older than the size cap's cut may count as other, though it is an {lost}.", "dim")


def savings_section(moment: Moment) -> Iterator[Text]:
    if found := savings(moment):
        yield heading("What would help")
        yield from table([[f"up to {format_bytes(size)}", change] for size, change in found], "><")


def breakdown(moment: Moment, title: str, key: str, top: int, width: int, is_asked: bool = False) -> Iterator[Text]:
    """Unless it `is_asked` for, a grouping that would say nothing is left out."""
    if key == "role":
        yield from roles_section(moment, title) if is_asked or moment.analysis.roles.say_much(moment.blocks) else ()
        return
    groups = moment.by(key)
    if not groups and is_asked:
        yield Text(f"The trace has no {NOUNS[key]} for any of these blocks.", "yellow")
    if not groups or not (is_asked or _says_much(moment, key, groups)):
        return
    if key == "site" and {group.name for group in groups} <= {NO_STACK, OLDER}:
        key, groups = "block size", moment.analysis.accounts.by_size(moment.blocks)
    yield heading(f"{title} by {NOUNS.get(key, key)}")
    rows = group_rows(groups, top, 1000 if key == "stack" else 100)
    lines = table([[size, f"{share / moment.bytes:.0%}", count, name] for size, share, count, name in rows], ">>><")
    column = min(max(line.cell_len for line in lines[:top]), 72) + 2
    for line, group in zip(lines, groups[:top], strict=False):
        if (remark := printable(_remark(moment, key, group))) and line.cell_len < column < width - 20:
            line.append(" " * (column - line.cell_len) + remark[: width - column], "dim")
    yield from lines


def _says_much(moment: Moment, key: str, groups: list[Group]) -> bool:
    if key == "library":
        return len(groups) > 1 and not moment.analysis.roles.say_much(moment.blocks)
    if key == "holder":  # a model's and an optimizer's own tensors are told by their roles
        found = np.concatenate([group.blocks for group in groups if group.name != UNNAMED[key]])
        sizes = moment.analysis.roles.bytes_of(found)
        return 10 * (sizes["activations"] + sizes["temporaries"] + sizes["other"]) >= moment.bytes
    return True


def _remark(moment: Moment, key: str, group: Group) -> str:
    """A site's line of source or its workspace, or the shape of a module's or a holder's largest tensor."""
    analysis = moment.analysis
    if key == "site":
        frame = analysis.accounts.frame_of(group.largest)
        parts = analysis.accounts.by_name(group.blocks, analysis.roles.detail.take(group.blocks))
        if 2 * parts[0].bytes > group.bytes and analysis.roles.role[parts[0].largest] == Role.WORKSPACE:
            return f"{'mostly ' if parts[1:] else ''}workspace: {parts[0].name}"
        return analysis.sources.line(frame) if frame else ""
    return analysis.tensors.shape[group.largest] if key in ("module", "holder") and group.name != UNNAMED[key] else ""


def _figures(group: Group, moment: Moment) -> list[str]:
    return [format_bytes(group.bytes), f"{group.bytes / moment.bytes:.0%}", plural(len(group.blocks), "block")]


def group_rows(groups: list[Group], top: int, longest: int = 100) -> Iterator[tuple[str, int, str, str]]:
    rest = groups[top:]
    shown = (([group], group.name[:longest]) for group in groups[:top])
    for some, name in chain(shown, [(rest, f"({len(rest):,} more)")]):
        if some:
            size = sum(group.bytes for group in some)
            yield format_bytes(size), size, plural(sum(len(group.blocks) for group in some), "block"), name
