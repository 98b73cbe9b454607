"""Where a finding's events and blocks are among those that are loaded."""

from dataclasses import dataclass, field

import numpy as np

from allotrace.analysis import Finding
from allotrace.compat import Self
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.viewer.model.document import Parts


@dataclass(frozen=True)
class Located:
    """What lies outside the loaded part of a long trace is left out."""

    rows: dict[int, Row] = field(default_factory=dict)  # by the operation's place in the finding, from 1
    missing_wait: tuple[Row, Row] | None = None
    blocks: tuple[BlockId, ...] = ()

    @classmethod
    def of(cls, parts: Parts, finding: Finding | None) -> Self:
        if not finding:
            return cls()
        rows = {place: row for place, op in enumerate(finding.ops, 1) if (row := parts.row_of(op.event)) != NONE}
        first, second = map(parts.row_of, finding.missing_wait or (NONE, NONE))
        blocks = parts.blocks_with_ids(np.array(finding.blocks, np.int64))
        return cls(rows, None if NONE in (first, second) else (first, second), tuple(map(BlockId, blocks.tolist())))
