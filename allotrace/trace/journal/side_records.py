"""Turns a journal's side records into side tables. A record may be written long after the event that it is about."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.journal.catalog import Catalog
from allotrace.trace.side_tables import SIDE_TABLES, Table, defaults, text_fields


class SideRecords:
    """The records of tables that this release does not know are passed over."""

    def __init__(self, slots: NDArray[Any], catalog: Catalog, latest: int) -> None:
        """`latest` is the time of the last event that the records may be about."""
        self._tables: dict[str, tuple[Table, NDArray[np.int64], NDArray[np.bool_]]] = {}
        slots = slots[slots["time"] <= np.where(slots["is_exact"], latest, np.iinfo(np.int64).max)]
        slots = slots[np.argsort(slots["time"], kind="stable")]
        ids = np.unique(slots["table"]).tolist()
        for name, dtype in SIDE_TABLES.items():
            if not len(own := slots[np.isin(slots["table"], [key for key in ids if catalog.word(key) == name])]):
                continue
            table = defaults(dtype, len(own))
            is_written = np.arange(dtype.itemsize) < own["length"][:, None]
            np.copyto(table.view(np.uint8).reshape(len(own), -1), own["record"][:, : dtype.itemsize], where=is_written)
            for field in text_fields(dtype):
                table[field] = np.maximum(catalog.texts.indexes(table[field]), 0)
            self._tables[name] = table, np.minimum(own["time"], latest), own["is_exact"]

    def of(self, times: NDArray[np.int64], after: int) -> dict[str, Table]:
        """The tables of the events with these times, which are the first since the time `after`."""
        found = {}
        for name, (table, when, is_exact) in self._tables.items():
            due = slice(*np.searchsorted(when, [after, times[-1]], "right"))
            records = table[due].copy()
            records["row"] = np.maximum(np.searchsorted(times, when[due], "right") - 1, 0)
            # The event may have been erased, or dropped by a size cap.
            found[name] = records[~is_exact[due] | (times[records["row"]] == when[due])]
        return found
