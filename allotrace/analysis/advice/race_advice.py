"""Fixes for missing order, in the terms of the library that the user writes in."""

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.libraries import CUDA, LIBRARIES, Library, library_named
from allotrace.trace.ids import Row, StackId


def dialect(analysis: Analysis, *rows: Row) -> Library:
    """The library whose stream objects the user has at hand where these events were made."""
    libraries = [analysis.sites.library(StackId(analysis.events.stack[row])).removesuffix("_cuda") for row in rows]
    # Calls into a compiled module leave no frame of its own, so the pool and the imports have to tell.
    if any(not frame.module for row in rows for frame in analysis.trace.stack(row)):
        libraries += [analysis.trace.meta.pools[analysis.events.pool[row]].library for row in rows]
        libraries = [name for name in libraries if library_named(name) is not CUDA]
        libraries += [name for name in LIBRARIES if name in analysis.trace.meta.versions]
    return next((library for library in map(library_named, libraries) if library.wait_code), CUDA)


def wait(library: Library, waiter: str, other: str) -> str:
    return library.wait_code.format(waiter=waiter, other=other)
