"""The program's own names for its streams and tensors, where its source gives them."""

import ast
import re

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.call_sites import own_frames
from allotrace.analysis.model.handle_names import POOLED, making_frame
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Op

_WITH_STREAM = re.compile(r"with\b.*\bstream\(([\w.]+)\)")
_DECLARED = re.compile(r"cu(?:da)?StreamCreate\w*\(\s*&([\w.>-]+)\s*[,)]")


def _assigned(line: str) -> list[tuple[str, str]]:
    """The names that a line of Python assigns, each with the code of its value."""
    try:
        statement = ast.parse(line[:500]).body[0]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return []
    if not isinstance(statement, ast.Assign):
        return []
    pairs = [(statement.targets[0], statement.value)]
    if isinstance(statement.targets[0], ast.Tuple) and isinstance(statement.value, ast.Tuple):
        pairs = list(zip(statement.targets[0].elts, statement.value.elts, strict=False))
    elif isinstance(statement.targets[0], ast.Tuple) and isinstance(statement.value, ast.GeneratorExp | ast.ListComp):
        pairs = [(name, statement.value.elt) for name in statement.targets[0].elts]
    named = [(name, value) for name, value in pairs if isinstance(name, ast.Name | ast.Attribute)]
    return [(ast.unparse(name), ast.unparse(value)) for name, value in named if not isinstance(value, ast.ListComp)]


def stream_variable(analysis: Analysis, row: Row) -> str:
    """For the stream of this row; empty when the source does not say."""
    events, trace = analysis.events, analysis.trace
    for frame in own_frames(trace.stack(row))[:1] if events.op[row] != Op.FREE else ():
        for header in analysis.sources.enclosing(frame):
            if found := _WITH_STREAM.match(header):
                return found[1]
    if (created := analysis.streams[int(events.stream[row])].created) == NONE:
        return ""
    creations = events.where(Op.STREAM_CREATE)
    same = [stack for stack in np.unique(events.stack[creations]) if trace.stacks[stack] == trace.stack(Row(created))]
    alike = creations[np.isin(events.stack[creations], same)].tolist()
    line = analysis.sources.code(making_frame(trace.stack(Row(created)), "stream"))
    names = _DECLARED.findall(line) or [name for name, code in _assigned(line) if re.search(r"(?i)stream\w*\(", code)]
    return names[alike.index(created)] if len(names) == len(alike) < POOLED else ""


def tensor_variable(analysis: Analysis, block: BlockId) -> str:
    """What the line that made the block assigns, if the block outlived that line."""
    blocks, sites, stacks = analysis.blocks, analysis.sites, analysis.events.stack
    if re.fullmatch(r"[\w.]+", path := analysis.holders.path[block].rpartition("(): ")[2]):
        return path
    frame = sites.frame(stacks[blocks.alloc[block]])
    if blocks.free[block] != NONE and sites.frame(stacks[blocks.free[block]]) == frame:
        return ""
    names = [name for name, code in _assigned(analysis.sources.code(frame)) if not re.search(r"Stream\(|Event\(", code)]
    return names[0] if len(names) == 1 else ""
