"""The logging resource adaptor for RMM, as a class."""

import os
import sys
import weakref
from typing import Any

import rmm

from allotrace.compat import Self
from allotrace.hooks import native
from allotrace.hooks.adaptors.rmm import is_hooked_natively, logging_callbacks
from allotrace.recording.session import Recording

_IS_NATIVE = is_hooked_natively()
# The native hooks see every resource, so ours only forwards requests: it is a limiting adaptor with no real limit.
_Base: Any = rmm.mr.LimitingResourceAdaptor if _IS_NATIVE else rmm.mr.CallbackMemoryResource


class TraceResourceAdaptor(_Base):  # type: ignore[misc]
    """An RMM resource that passes requests to `upstream`, and records the process to `path` until it is closed.

    It is closed by `close`, at the end of a `with` block, when it is collected, or at exit. If a recording is already
    under way and no `path` is given, its blocks go to that one.
    """

    def __new__(cls, upstream: Any, path: str | os.PathLike[str] | None = None) -> Self:
        adaptor: Self = super().__new__(cls, upstream, sys.maxsize) if _IS_NATIVE else super().__new__(cls)
        return adaptor

    def __init__(self, upstream: Any, path: str | os.PathLike[str] | None = None) -> None:
        if not _IS_NATIVE:
            super().__init__(*logging_callbacks(upstream))
        self._upstream = upstream
        recording = Recording(path or "trace.arrow")
        if path or not native.recorder().allotrace_is_on():
            recording.start()
        self._finish = weakref.finalize(self, recording.stop)

    def get_upstream(self) -> Any:
        return self._upstream

    def close(self) -> None:
        """Write the trace. The resource goes on serving requests."""
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
