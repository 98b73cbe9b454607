"""Fixes for missing order, in the terms of the library that the user writes in."""

from typing import Final

from allotrace.analysis.analysis import Analysis

_WAITS: Final = {
    "torch": "`{waiter}.wait_stream({other})`",
    "cupy": "`{waiter}.wait_event({other}.record())`",
    "numba": "`event.record({other}); event.wait({waiter})`",
    "cuda": "`cudaEventRecord(event, {other}); cudaStreamWaitEvent({waiter}, event)`",
}
_SYNCS: Final = {"cuda": "`cudaStreamSynchronize(stream)`"}


def dialect(analysis: Analysis, *rows: int) -> str:
    """The library whose stream objects the user has at hand where these events were made."""
    libraries = [analysis.sites.library(int(analysis.events.stack[row])).removesuffix("_cuda") for row in rows]
    # Calls into a compiled module leave no frame of its own, so the pool and the imports have to tell.
    if any(not frame.module for row in rows for frame in analysis.trace.stack(row)):
        libraries += [analysis.trace.meta.pools[analysis.events.pool[row]].library for row in rows]
        libraries = [library for library in libraries if library != "cuda"]
        libraries += [name for name in _WAITS if name in analysis.trace.meta.versions]
    return next((library for library in libraries if library in _WAITS), "cuda")


def wait(library: str, waiter: str, other: str) -> str:
    return _WAITS[library].format(waiter=waiter, other=other)


def sync(library: str) -> str:
    return _SYNCS.get(library, "`stream.synchronize()`")
