"""The blocks that the address map shows: the recording's, or those of a replay."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE
from allotrace.viewer.model.address_space import AddressSpace, BlockColumns
from allotrace.viewer.model.scope import OTHERS, SLAB, ScopeMemory


@dataclass(frozen=True, eq=False)
class ReplayLayout:
    """Where a replay put its blocks."""

    spaces: dict[int, AddressSpace]  # by device, on the recording's rows
    recorded: NDArray[np.int32]  # for each block, the recording's, or NONE for the allocator's own

    @classmethod
    def of(cls, replayed: Analysis, recording: Analysis, origin: Rows) -> Self:
        """`origin` is the recording's row for each of the replay's."""
        blocks, origin = replayed.blocks, append(origin, np.int32(NONE))  # the last entry serves NONE
        rows = origin[blocks.alloc], origin[blocks.free], origin[blocks.reclaim]
        table = BlockColumns(*rows, blocks.address, blocks.size, blocks.parent.copy(), blocks.is_slab)
        place = replayed.accounts.place
        spaces = {device: AddressSpace(table, np.flatnonzero(place == device)) for device in np.unique(place).tolist()}
        return cls(spaces, np.where(blocks.is_slab, np.int32(NONE), recording.blocks.target[table.alloc]))


class BlockMap:
    """Its blocks are numbered as in `space.table`."""

    def __init__(self, holdings: ScopeMemory, replay: ReplayLayout | None = None) -> None:
        self.holdings, self.replay = holdings, replay
        self.space, self.colour, self._recorded = holdings.space, holdings.colour, None
        if replay and (space := replay.spaces.get(holdings.scope.device)):
            self.space, self._recorded = space, replay.recorded
            colours = append(holdings.colour, np.uint8(OTHERS))[replay.recorded]
            self.colour = np.where(space.table.is_slab, np.uint8(SLAB), colours)

    @property
    def is_replay(self) -> bool:
        return self._recorded is not None

    def in_recording(self, block: int) -> BlockId:
        return BlockId(block if self._recorded is None or block == NONE else self._recorded[block])

    def from_recording(self, block: BlockId) -> BlockId:
        if self._recorded is None or block == NONE:
            return block
        first = int((self._recorded == block).argmax())
        return BlockId(first) if self._recorded[first] == block else NONE
