"""Finds events by address, size, kernel, call or source file."""

import operator
import re
from collections.abc import Collection
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.names import Names
from allotrace.arrays import append
from allotrace.errors import UserError
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Op, Result
from allotrace.units import parse_bytes
from allotrace.viewer.model.lanes import on_memory

_COMPARISONS: Final = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt, "=": operator.eq}
_WORD: Final = re.compile(r"[<>=]=?\s*[\d.]\S*(?:\s+(?:[kmgt]i?)?b\b)?|\S+")
_SIZE: Final = re.compile(r"(>=|<=|[<>=])\s*([\d.].*)")


def search(analysis: Analysis, query: str) -> Rows:
    """The rows that match every word of the query, whatever its case.

    A word is an address (`0x7f00…`), a size (`>1MiB`), `#ROW`, `stream:N`, `thread:N`, `block:N`, `failed`,
    `FILE:LINE`, or a part of the name of a call, kernel, mark, function or file.
    """
    found = np.ones(len(analysis.events), bool)
    for word in _WORD.findall(query.lower()):
        found &= _match(analysis, word)
    return np.flatnonzero(found).astype(np.int32)


def search_blocks(analysis: Analysis, blocks: Rows, query: str, columns: Collection[Names]) -> Rows:
    """Those of the blocks that match every word: by their allocations, or by their texts in any of the columns."""
    for word in _WORD.findall(query.lower()):
        found = _match(analysis, word)[analysis.blocks.alloc[blocks]]
        for names in columns:
            found |= np.array([word in text.lower() for text in names.texts])[names.codes[blocks]]
        blocks = blocks[found]
    return blocks


def _of_size(analysis: Analysis, sign: str, size: int) -> Mask:
    events, blocks = analysis.events, analysis.blocks
    compare, size = _COMPARISONS[sign], min(size, 1 << 62)
    found: Mask = compare(events.size, size) & on_memory(events, slice(None))
    # Most frees do not say how large their block is.
    freed = np.flatnonzero(blocks.freed_by_call & (blocks.free != NONE))
    found[blocks.free[freed]] = compare(blocks.size[freed], size)
    return found


def _match(analysis: Analysis, word: str) -> Mask:
    events = analysis.events
    if word.startswith("0x"):
        if not re.fullmatch(r"0x[0-9a-f]{1,16}", word):
            raise UserError(f"{word} is not an address: write 0x and up to 16 hexadecimal digits.")
        return _at_address(analysis, np.uint64(int(word, 16)))
    if match := _SIZE.fullmatch(word):
        return _of_size(analysis, match[1], parse_bytes(match[2]))
    if word == "failed":
        return np.asarray((events.result > 0) & (events.result != Result.NOT_READY))
    if match := re.fullmatch(r"(#|stream:|thread:|block:)(\d[\d,]{0,17})", word):
        number = int(match[2].replace(",", ""))
        if match[1] == "#":
            return np.asarray(analysis.trace.numbers_of(np.arange(len(events))) == number)
        if match[1] == "block:":
            return _naming(analysis, events.block[analysis.blocks.alloc] == number)
        return np.asarray((events.stream if match[1] == "stream:" else events.thread) == number)
    return _with_text(analysis, word)


def _naming(analysis: Analysis, wanted: Mask) -> Mask:
    """The events that name any of these blocks."""
    blocks, wanted = analysis.blocks, append(wanted, False)  # the last entry serves NONE
    found: Mask = wanted[blocks.target] | wanted[blocks.source]
    found[analysis.trace.pointers["row"][wanted[blocks.pointee]]] = True
    return found


def _at_address(analysis: Analysis, address: np.uint64) -> Mask:
    """The lives of all the blocks that ever held the address, and the calls that covered it without a block."""
    events, blocks, pointers = analysis.events, analysis.blocks, analysis.trace.pointers
    # A start above the address wraps round to a huge offset.
    found = _naming(analysis, address - blocks.address < np.maximum(blocks.size, 1).view(np.uint64))
    rows = events.where(Op.FREE, Op.COPY, Op.MEMSET, Op.PREFETCH, Op.ADVISE)
    for column in (events.address, events.source):
        starts = column[rows]
        found[rows[(starts != 0) & (address - starts < np.maximum(events.size[rows], 1))]] = True
    found[pointers["row"][pointers["address"] == address]] = True
    return found


def _with_text(analysis: Analysis, word: str) -> Mask:
    trace, events = analysis.trace, analysis.events
    if place := re.fullmatch(r"(.+):(\d{1,10})", word):
        frames = [
            frame.line == int(place[2]) and frame.file.lower().endswith(place[1]) for frame in trace.stacks.frames
        ]
    else:
        frames = [word in frame.file.lower() or word in frame.function.lower() for frame in trace.stacks.frames]
    found: Mask = (trace.stacks.innermost(np.array(frames, bool)) >= 0)[events.stack]
    for texts, column in ((trace.names, events.name), (trace.labels, events.label)):
        if any(hits := [word in text.lower() for text in texts]):
            found |= np.array(hits)[column]
    return found
