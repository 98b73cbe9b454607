"""Who held each block, as the walks of Python's objects found."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.names import Names, fold_layers
from allotrace.analysis.model.records import blocks_named_by
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace

GRAPH = "the autograd graph of "


@dataclass(frozen=True)
class Holding:
    """Blocks that are held in the same way, such as the items of one list."""

    path: str
    cycle: str  # the way from the path's first object back to itself, if nothing else keeps that alive
    bytes: int
    blocks: Rows

    def __str__(self) -> str:
        through = GRAPH if self.path.startswith(GRAPH) else ""
        name = f"{through}`{self.path.removeprefix(GRAPH)}`"
        if not self.cycle:
            return name
        cycle = f"a reference cycle, in which `{self.cycle}` leads back to its start"
        return cycle if self.cycle.startswith(self.path) else f"{name}, and that only by {cycle}"


class Holders:
    def __init__(self, trace: Trace, blocks: Blocks) -> None:
        self._trace, self._blocks = trace, blocks
        found, records = blocks_named_by(blocks, trace.table("holders"))
        saved, graphs = self._saved_by_graphs()
        # A variable that holds the block itself comes first.
        self._block = np.concatenate([found, saved])
        self._records = np.concatenate([records, graphs])
        self._is_direct = np.arange(len(self._block)) < len(found)

    def _saved_by_graphs(self) -> tuple[Rows, np.ndarray]:
        """The blocks that autograd nodes held at each walk, with the record of the tensor that leads to the node."""
        table = self._trace.table("holders")
        graphs = table[table["last_node"] >= table["first_node"]]
        saved, saves = blocks_named_by(self._blocks, self._trace.table("saved")[: None if len(graphs) else 0])
        blocks, records = [saved[:0]], [graphs[:0]]
        for walk in np.unique(graphs["walk"]).tolist():
            own = np.sort(graphs[graphs["walk"] == walk], order="last_node")
            row = int(own["row"].min())
            alive = np.flatnonzero((saves["row"] <= row) & self._blocks.is_live(saved, row + 1))
            numbers = saves["sequence"][alive]
            graph = own[np.minimum(np.searchsorted(own["last_node"], numbers), len(own) - 1)]
            is_inside = (graph["first_node"] <= numbers) & (numbers <= graph["last_node"])
            blocks.append(saved[alive[is_inside]])
            records.append(graph[is_inside])
        return np.concatenate(blocks), np.concatenate(records)

    def _choose(self, row: int) -> tuple[Rows, Rows]:
        """Each block that some walk found, and its entry: from the first walk since this row, or else the last."""
        rows = self._records["row"].astype(np.int64)
        distance = np.where(rows >= row, rows - row, len(self._trace) + row - rows)
        order = np.lexsort((self._records["walk"], distance, ~self._is_direct, self._block))
        blocks, first = np.unique(self._block[order], return_index=True)
        return blocks, order[first]

    def _path(self, entry: int) -> str:
        return ("" if self._is_direct[entry] else GRAPH) + self._trace.texts[int(self._records["path"][entry])]

    def paths_at(self, row: int) -> Names:
        """By block; empty where no walk found it."""
        blocks, entries = self._choose(row)
        codes = np.zeros(len(self._blocks), np.int32)
        codes[blocks] = np.arange(1, len(blocks) + 1)
        return Names.of(codes, ["", *map(self._path, entries.tolist())])

    @cached_property
    def path(self) -> Names:
        """As the last walk that found each block saw it."""
        return self.paths_at(len(self._trace))

    def of(self, blocks: Rows, row: Row) -> list[Holding]:
        """Largest first. Blocks that no walk found are left out."""
        found, entries = self._choose(row)
        is_wanted = np.isin(found, blocks)
        groups: dict[tuple[str, str], dict[BlockId, str]] = {}
        for block, entry in zip(found[is_wanted].tolist(), entries[is_wanted].tolist(), strict=True):
            path, cycle = self._path(entry), self._trace.texts[self._records["cycle"][entry]]
            groups.setdefault((fold_layers(path), fold_layers(cycle)), {})[block] = path
        holdings = []
        for (folded, cycle), paths in groups.items():
            some, names = np.array(list(paths)), Counter(paths.values())
            path = folded if len(names) > 1 else next(iter(names))
            holdings.append(Holding(path, cycle, int(self._blocks.size[some].sum()), some))
        return sorted(holdings, key=lambda holding: -holding.bytes)

    @cached_property
    def is_collected(self) -> Mask:
        """By block: whether it was Python's cycle collector that freed it."""
        return np.asarray(
            (self._blocks.free != NONE) & np.isin(self._blocks.free, self._trace.table("collected")["row"])
        )

    @cached_property
    def in_cycles(self) -> Rows:
        """The blocks that a walk found with only a reference cycle holding them."""
        return np.unique(self._block[self._records["cycle"] > 0])

    def ran_out_of_time(self, row: Row) -> bool:
        """Whether the first walk since this row did."""
        walks = self._trace.table("walks")
        return not walks["is_whole"][walks["row"] >= row][:1].all()
