"""Finds the blocks that side tables' records are about."""

import numpy as np

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.arrays import append
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE
from allotrace.trace.side_tables import Table


def blocks_allocated_by(blocks: Blocks, table: Table) -> tuple[Rows, Table]:
    """For records on allocations. Those of other rows, such as a failed request, are left out."""
    found = np.searchsorted(blocks.alloc, table["row"])
    is_there = append(blocks.alloc, NONE)[found] == table["row"]
    return found[is_there], table[is_there]


def blocks_named_by(blocks: Blocks, table: Table) -> tuple[Rows, Table]:
    """For records with an `address`: the block that began there at the record's row. Others are left out."""
    if not len(table):
        return np.zeros(0, np.int64), table
    addresses, which = np.unique(table["address"], return_inverse=True)
    place = np.minimum(np.searchsorted(addresses, blocks.address), len(addresses) - 1)
    some = np.flatnonzero((addresses[place] == blocks.address) & ~blocks.is_slab & (blocks.size > 0))
    some = some[np.argsort(place[some], kind="stable")]
    keys = pair_keys(place[some], blocks.alloc[some])
    found = append(some, NONE)[np.searchsorted(keys, pair_keys(which, table["row"]), "right") - 1]
    is_there = found != NONE
    found, table = found[is_there], table[is_there]
    is_there = (blocks.address[found] == table["address"]) & blocks.is_live(found, table["row"] + 1)
    return found[is_there], table[is_there]
