"""All about the selection: the finding, the event, and the block's life."""

import textwrap
from functools import partial
from itertools import groupby
from typing import Final

import numpy as np
from PySide6.QtGui import QResizeEvent

from allotrace.analysis import Finding
from allotrace.analysis.describe import describe_event
from allotrace.analysis.model.call_sites import frame_name, is_cuda_itself, is_users, library_of
from allotrace.analysis.model.sources import EDITED
from allotrace.terminal import plural
from allotrace.trace.ids import BlockId, Row, StackId
from allotrace.trace.schema import NONE, Op
from allotrace.trace.stacks import Frame, Stack
from allotrace.viewer.model.axis import format_duration, has_times
from allotrace.viewer.model.block_history import BlockHistory, blocks_of
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.lanes import on_memory
from allotrace.viewer.model.source_lookup import find_source
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Selection, Session
from allotrace.viewer.widgets.rich_text import Document, sentence

CONTEXT: Final = 2
"""Source lines on each side of a frame's."""
MOST_USES: Final = 12
MOST_FRAMES: Final = 200


class Details(Document):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Details")
        self._toggled: set[object] = set()
        self._shown = Selection()
        self._width = 0
        session.filled.connect(self.rewrite)
        session.selected.connect(self._follow_selection)

    def _follow_selection(self) -> None:
        before, self._shown = self._shown, self.session.selection
        if before.finding is not self._shown.finding or before.block != self._shown.block:
            self._toggled.clear()
            self.verticalScrollBar().setValue(0)
        self.rewrite()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if self.width() != self._width:
            self._width = self.width()
            self.rewrite()

    def _toggle(self, what: object) -> None:
        self._toggled ^= {what}
        self.rewrite()

    def write(self) -> None:
        parts, selection = self.session.parts, self.session.selection
        if not parts:
            self.line().dim(self.session.why_missing())
        elif selection.finding:
            self._write_finding(parts, selection.finding)
        elif selection.row != NONE:
            self._write_event(parts, selection.row)
        else:
            self.line().add("Nothing is selected.", bold=True)
            self.line(gap=6).dim("Click a finding, a call in a lane, a block or a point on the memory curve.")
            self.line(gap=6).dim("P goes to the peak, N to the next finding, and F1 lists every key.")
        if parts and selection.life:
            self._write_life(parts, selection.life)

    def _write_finding(self, parts: Parts, finding: Finding) -> None:
        session, colour = self.session, self.session.theme.severity(finding.severity)
        self.line().add(f"{finding.severity}: {finding.kind}", colour, bold=True, scale=1.2)
        self.dim(f"  {finding.count:,} times" if finding.count > 1 else "")
        if len(findings := navigation.findings_in_range(session)) > 1 and finding in findings:
            self.dim(f"  {findings.index(finding) + 1} of {len(findings):,}, ")
            self.add("next", link=partial(navigation.step_finding, session, 1))
        if session.selection.source:
            self.line().dim(f"In the replay under {session.selection.source}, shown on the recording's events.")
        self.line(gap=4).add(sentence(finding.message))
        if finding.fix:
            self.line(gap=6).add("Fix: ", bold=True)
            for place, piece in enumerate(finding.fix.split("`")):
                self.add(piece, fixed=place % 2 == 1)
        for detail in finding.details:
            self.line(gap=4).dim(detail)
        for number, op in enumerate(finding.ops, 1):
            show = partial(navigation.show_number, session, op.event, keep_finding=True)
            self.line(gap=12).add(f"{number}. {op.role}: ", colour, bold=True).add(op.description, link=show)
            self._write_stack(parts, *parts.stack_of(op), ("op", number))

    def _write_event(self, parts: Parts, row: Row) -> None:
        session, analysis, events = self.session, parts.analysis, parts.analysis.events
        self.line().add(describe_event(analysis.trace, row), bold=True, scale=1.2)
        facts = [f"Event {analysis.trace.number(row):,}"]
        if has_times(events):
            facts.append(f"at {events.time[row] / 1e9:.6f} s")
        if has_times(events) and events.duration[row]:
            facts.append(f"took {format_duration(int(events.duration[row]))} on the host")
        self.line(gap=3).dim(", ".join(filter(None, [*facts, parts.step_text(row)])))
        places = [f"{analysis.streams.name(events.stream[row])} (stream:{events.stream[row]})"] * int(
            events.stream[row] != NONE
        )
        places += [f"thread {events.thread[row]}"] * bool(events.thread[row])
        places += [f"device {events.device[row]}"] * int(events.device[row] != NONE)
        self.line().dim(sentence(", ".join(places)))
        if events.within[row]:
            self.line().dim(f"Made from inside the {analysis.trace.meta.pools[events.within[row]]} allocator")
        if events.op[row] == Op.LAUNCH and "(" in (label := analysis.trace.label(row)):
            whole = "kernel" in self._toggled or len(label) <= 120
            self.line(gap=3).add(label if whole else label[:100], session.theme.dim, fixed=True)
            self.add("" if whole else " more…", link=partial(self._toggle, "kernel"))
        for name, column in (("Address", events.address), ("Source", events.source)):
            if column[row] and on_memory(events, row) and (name == "Address" or events.op[row] == Op.COPY):
                self.line().add(f"{name} ").add(f"{int(column[row]):#x}", fixed=True)
                self.dim(f"  {int(events.size[row]):,} bytes" if events.size[row] and name == "Address" else "")
        for other in parts.waits.partners(row)[:MOST_USES].tolist() if parts.waits else ():
            self.line(gap=3).add("Waits for " if other < row else "Awaited by ")
            self._link_event(parts, other)
        if parts.accounts and len(named := blocks_of(analysis, row)) > 1:
            self.line(gap=6).add(f"Names {len(named)} blocks:")
            for block in named[: 2 * MOST_USES]:
                chosen = block == session.selection.block
                self.line(12).add(analysis.describe_block(block), bold=chosen, link=partial(session.select, row, block))
        if parts.accounts and len(touched := analysis.footprints.at_event(row)):
            self.heading("Loads and stores")
            for index in touched[: 2 * MOST_USES].tolist():
                self.line().add(sentence(analysis.footprints.describe(index)))
                if (block := BlockId(analysis.footprints.block[index])) == NONE:
                    self.add(", outside every block")
                else:
                    self.add(" of ").add(analysis.describe_block(block), link=partial(session.select, row, block))
        self.heading("Stack")
        self._write_stack(parts, *parts.stack_at(row), "event")

    def _link_event(self, parts: Parts, row: Row, block: BlockId = NONE) -> None:
        text = parts.analysis.operation("", row).description
        self.add(
            text, bold=row == self.session.selection.row, link=partial(navigation.show_event, self.session, row, block)
        )

    def _write_stack(self, parts: Parts, stack: Stack, site: Frame | None, owner: object) -> None:
        """Runs of library frames are folded. The call site never is, and comes with its source."""
        if not stack:
            self.line(12).dim("No stack was recorded.")
        first = next((place for place, frame in enumerate(stack) if frame == site), None)
        for users, group in groupby(enumerate(stack[:MOST_FRAMES]), lambda pair: is_users(pair[1]) or pair[0] == first):
            run = list(group)
            fold = (owner, "fold", run[0][0])
            if not users and first is not None:
                libraries = dict.fromkeys("CUDA" if is_cuda_itself(frame) else library_of(frame) for _, frame in run)
                text = f"{'▾' if fold in self._toggled else '▸'} {plural(len(run), 'frame')} in {', '.join(libraries)}"
                self.line(12).add(text, self.session.theme.dim, link=partial(self._toggle, fold))
                if fold not in self._toggled:
                    continue
            for place, frame in run:
                self._write_frame(parts, frame, (owner, place), place == first, 12 if users or first is None else 24)

    def _write_frame(self, parts: Parts, frame: Frame, key: object, opens: bool, indent: int) -> None:
        theme, source = self.session.theme, find_source(parts.analysis, frame)
        link = partial(self._toggle, key) if source and not source.is_edited else None
        edit = partial(self.session.edit_requested.emit, frame)
        self.line(indent, hang=12).add(
            frame_name(frame)[:160], link=link, tip=f"{frame.file}:{frame.line} in {frame.function}"
        )
        if opens and frame.line > 0 and not source:
            self.add(
                "  find\N{NO-BREAK SPACE}source", theme.dim, link=edit, tip="It is not here. Choose a source root."
            )
        if not source or opens == (key in self._toggled):
            return
        if source.is_edited:
            self.dim(f"  {EDITED}")
        elif str(source.path) != frame.file:
            self.add(
                "  (local\N{NO-BREAK SPACE}copy)",
                theme.dim,
                tip=f"This is {source.path}. The program ran {frame.file}.",
            )
        self.add("  edit", link=edit, tip="Open it in your editor.")
        start = max(source.line - 1 - CONTEXT, 0)
        excerpt = "\n".join(line[:200].expandtabs(4) for line in source.lines[start : source.line + CONTEXT])
        for number, line in enumerate(
            [] if source.is_edited else textwrap.dedent(excerpt).rstrip().split("\n"), start + 1
        ):
            self.line(indent, 0, theme.highlight if number == source.line else theme.stripe, hang=36)
            # Only the frame's own line may wrap: its neighbours are there to be recognised, not read.
            text = line if number == source.line else self.fitted(line, indent + 70)
            self.add(f"{number:4} ", theme.dim, fixed=True).add(text, fixed=True)

    def _write_life(self, parts: Parts, life: BlockHistory) -> None:
        session, analysis, blocks, block = self.session, parts.analysis, parts.analysis.blocks, life.block
        self.heading("The slab's life" if blocks.is_slab[block] else "The block's life")
        self.add("  zoom to it", link=partial(navigation.zoom_to_life, session))
        text = analysis.describe_block(block)
        self.line(gap=3).add(sentence(text)).dim(f" ({int(blocks.size[block]):,} bytes)")
        self.line().add(f"{int(blocks.address[block]):#x}", fixed=True)
        # A part of a long trace lacks the earlier blocks at this address.
        self.dim("" if session.long else f"  generation {life.generation:,}")
        if (slab := BlockId(blocks.parent[block])) != NONE:
            self.dim(", in ").add("this slab", link=partial(navigation.show_block, session, slab))
        facts = {"Role": analysis.roles.names, "Shape": analysis.tensors.shape, "Module": analysis.tensors.module}
        for title, names in (facts | {"Held by": analysis.holders.path}).items():
            if names[block] and not blocks.is_slab[block]:
                self.line(hang=12).dim(f"{title}: ").add(names[block])
        is_older = bool(session.long) and life.alloc < parts.axis.first_row
        if life.previous_tenant != NONE and (
            not session.long or blocks.alloc[life.previous_tenant] >= parts.axis.first_row
        ):
            self._write_tenant(parts, "Previous tenant", life.previous_tenant)

        uses = life.uses
        here = int(np.searchsorted(uses, session.selection.row))
        # The first and last uses matter most, and those around the selected one.
        third = MOST_USES // 3
        near = np.r_[:third, here - third // 2 : here + third // 2, len(uses) - third : len(uses)]
        shown = np.arange(len(uses)) if len(uses) <= MOST_USES else np.unique(near.clip(0, len(uses) - 1))
        steps = [(life.alloc, "Allocated", 0)]
        for place, skipped in zip(shown.tolist(), np.diff(shown, prepend=-1) - 1, strict=True):
            row = Row(uses[place])
            late = life.free != NONE and row > life.free
            steps.append((row, "Perhaps used" if row in life.doubtful else "Named later" if late else "Used", skipped))
        if life.free not in (NONE, life.alloc):
            steps.append((life.free, "Freed" if blocks.freed_by_call[block] else "Gone by", 0))
        if life.reclaim not in (NONE, life.free):
            steps.append((life.reclaim, "Reusable", 0))
        last_site = None
        for row, word, skipped in sorted(steps):
            if skipped:
                self.line(12, gap=3).dim(f"{plural(skipped, 'more use')}; Ctrl+Right steps through them")
            self.line(gap=3, hang=12).add(f"{word}: ")
            self._link_event(parts, row, block)
            if (site := analysis.sites.frame(StackId(analysis.events.stack[row]))) and site != last_site:
                self.line(12, 0).dim(frame_name(site)[:120])
            last_site = site
            if is_older and row == life.alloc:
                self.line(12, gap=3).dim("Uses before the loaded part are not listed.")
        if life.free == NONE:
            self.line(gap=3).add(
                f"Still live when {'this part' if analysis.trace.meta.ends_early else 'the trace'} ends."
            )
        self._write_tenant(parts, "Next tenant", life.next_tenant)

    def _write_tenant(self, parts: Parts, title: str, block: BlockId) -> None:
        if block != NONE:
            self.line(gap=3, hang=12).add(f"{title}: ")
            self.add(parts.analysis.describe_block(block), link=partial(navigation.show_block, self.session, block))
