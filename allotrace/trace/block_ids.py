"""Fills the `block` column, so that whatever makes a trace need only give addresses."""

import ctypes
import weakref

import numpy as np

from allotrace.native.bridge import check_status, engine
from allotrace.trace.events import Events, columns_of


class BlockNumbering:
    """Block `k` is the trace's k-th successful allocation. Feed it the events in order, in as many pieces as suits."""

    def __init__(self) -> None:
        library = engine()
        library.allotrace_numbering_new.restype = ctypes.c_void_p
        self._state = ctypes.c_void_p(library.allotrace_numbering_new())
        weakref.finalize(self, library.allotrace_numbering_delete, self._state)

    def fill(self, events: Events) -> None:
        events.block = np.empty(len(events), events.block.dtype)
        check_status("numbering", engine().allotrace_numbering_fill(self._state, columns_of(events)))
