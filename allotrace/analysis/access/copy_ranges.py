"""The bytes that each copy, memset and prefetch names."""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.interval_set import Spans, spans_of
from allotrace.analysis.model.blocks import Blocks
from allotrace.native.layout import Field, record
from allotrace.trace.events import Mask
from allotrace.trace.schema import NONE, Memory, Op
from allotrace.trace.trace import Trace

STRIDES: Final = record(
    "Strides", **dict.fromkeys(["width", "height", "depth", "pitch", "slice"], Field("i8", "uint64_t"))
)
"""The bytes of a strided range, from its start. No field is negative."""
_LARGEST: Final = 1 << 60


class CopyRanges:
    """Columns with an entry for each side of such a call that starts in a known block, failed calls included."""

    def __init__(self, trace: Trace, blocks: Blocks) -> None:
        events = trace.events
        targets, sources = events.where(Op.COPY, Op.MEMSET, Op.PREFETCH), events.where(Op.COPY)
        row = np.concatenate([sources, targets])
        is_source = np.arange(len(row)) < len(sources)
        block = np.concatenate([blocks.copied, blocks.target[targets]])
        memory = np.concatenate([events.source_memory[sources], events.memory[targets]])
        kept = np.flatnonzero((block != NONE) & (events.size[row] > 0) & (memory != Memory.ARRAY))
        kept = kept[np.argsort(row[kept], kind="stable")]

        self.row: NDArray[np.int32] = row[kept].astype(np.int32)
        self.is_source: Mask = is_source[kept]
        self.block: NDArray[np.int32] = block[kept]
        self.memory: NDArray[np.uint8] = memory[kept]
        self.is_live: Mask = blocks.is_live(self.block, self.row)
        self.is_access: Mask = (events.op[self.row] != Op.PREFETCH) & (events.result[self.row] <= 0)
        address = np.where(self.is_source, events.source[self.row], events.address[self.row])
        self.offset: NDArray[np.int64] = (address - blocks.address[self.block]).view(np.int64)
        self.end: NDArray[np.int64] = self.offset + np.minimum(events.size[self.row], _LARGEST).astype(np.int64)
        """Past the last byte, from the block's start."""

        self.stride: NDArray[np.int32] = np.full(len(self.row), NONE, np.int32)
        """Index into `strides`, or NONE for a flat range."""
        shaped = np.flatnonzero(np.isin(self.row, trace.shapes["row"]))
        shapes = trace.shapes[np.searchsorted(trace.shapes["row"], self.row[shaped])]
        self.stride[shaped] = np.arange(len(shaped))
        self.strides = strides = np.zeros(len(shaped), STRIDES)
        for name in STRIDES.names or ():
            source = shapes[f"source_{name}"] if name in ("pitch", "slice") else shapes[name]
            strides[name] = np.clip(np.where(self.is_source[shaped], source, shapes[name]), 0, 1 << 40)
        last = (strides["depth"] - 1.0) * strides["slice"] + (strides["height"] - 1.0) * strides["pitch"]
        self.end[shaped] = self.offset[shaped] + np.clip(last + strides["width"], 0, _LARGEST).astype(np.int64)

    def spans(self, side: int) -> Spans | None:
        """From the block's start; None if there are too many rows to list."""
        stride = self.stride[side]
        return spans_of(self.offset[side], self.end[side], None if stride == NONE else self.strides[stride])
