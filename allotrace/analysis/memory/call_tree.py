"""Adds blocks up along their allocations' stacks."""

from dataclasses import dataclass, field

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.call_sites import frame_name, is_cuda_itself, is_users, library_of
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Frame, Stack


@dataclass(eq=False)
class CallNode:
    name: str
    frame: Frame | None = None  # None for the root, and for a run of library frames
    bytes: int = 0
    count: int = 0
    largest: BlockId = NONE  # a block
    children: dict[Frame | str, "CallNode"] = field(default_factory=dict)


def call_tree(analysis: Analysis, blocks: Rows, fold_libraries: bool = True) -> CallNode:
    """The tree of callers, outermost at the root."""
    root = CallNode("all")
    if not len(blocks):
        return root
    sizes = analysis.blocks.size
    blocks = blocks[np.argsort(-sizes[blocks], kind="stable")]
    stacks, first, which, counts = np.unique(
        analysis.accounts.stacks_of(blocks), return_index=True, return_inverse=True, return_counts=True
    )
    totals = np.zeros(len(stacks), np.int64)
    np.add.at(totals, which, sizes[blocks])
    for group in np.argsort(first).tolist():
        path = [root]
        for step in _steps(analysis.trace.stacks[stacks[group]], analysis.sites.frame(stacks[group]), fold_libraries):
            if step not in path[-1].children:
                path[-1].children[step] = CallNode(step) if isinstance(step, str) else CallNode(frame_name(step), step)
            path.append(path[-1].children[step])
        for node in path:
            node.largest = node.largest if node.count else BlockId(blocks[first[group]])
            node.bytes += int(totals[group])
            node.count += int(counts[group])
    return root


def _steps(stack: Stack, site: Frame | None, fold_libraries: bool) -> list[Frame | str]:
    frames = [frame for frame in reversed(stack) if not is_cuda_itself(frame)]
    if not fold_libraries:
        return [*frames] or ["(no stack)"]
    steps: list[Frame | str] = []
    for frame in frames:
        if is_users(frame) or frame == site:
            steps.append(frame)
        elif (library := library_of(frame)) not in ("python", "c", "stdc++") and not (
            steps and isinstance(steps[-1], str)
        ):
            steps.append(f"[{library}]")
    return steps or ["(no stack)" if not frames else "[python]"]
