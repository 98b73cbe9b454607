"""The worker's side of a cluster's recording: the plugin, and the functions with which the client fetches traces."""

import asyncio
import os
import socket
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import WorkerPlugin

from allotrace.errors import TraceError
from allotrace.hooks import native
from allotrace.hooks.adaptors.dask_worker import mark_tasks
from allotrace.recording.session import Recording
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.journal.recovery import journals_in, recover
from allotrace.trace.loading import load_trace


@dataclass
class _ProcessRecording:
    """A process has one recording, however many workers run in it."""

    recording: Recording
    is_nested: bool  # it is cut from a recording that was already on, which keeps its own run
    workers: set[str] = field(default_factory=set)


_recordings: dict[str, _ProcessRecording] = {}
_stopping = threading.Lock()


def topic_of(run: str) -> str:
    return f"allotrace-{run}"


def folder_of(run: str, parent: str | None) -> Path:
    """Not in the worker's own folder, which Dask clears when the worker dies."""
    return Path(parent or tempfile.gettempdir(), f"allotrace-{run}")


class RecorderPlugin(WorkerPlugin):  # type: ignore[misc]
    """Records each worker from `setup` to `teardown`, and tells the scheduler's event log where the trace will be."""

    def __init__(self, run: str, parent: str | None, pools_only: bool) -> None:
        self.run, self.parent, self.pools_only = run, parent, pools_only
        self.name = topic_of(run)

    def setup(self, worker: Any) -> None:
        report = {"name": str(worker.name), "folder": str(folder_of(self.run, self.parent))}
        try:
            if self.run not in _recordings:
                _recordings[self.run] = self._start()
                mark_tasks(worker)
            else:
                mark_tasks(worker, rename=False)
            _recordings[self.run].workers.add(worker.id)
            report["file"] = _recordings[self.run].recording.path.name
        except Exception as error:  # Dask would take a late joiner down with its plugin
            report["error"] = str(error)
        worker.log_event(self.name, report | {"host": socket.gethostname()})

    def _start(self) -> _ProcessRecording:
        folder = folder_of(self.run, self.parent)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        is_nested = bool(native.recorder().allotrace_is_on())
        recording = Recording(folder / f"{os.urandom(8).hex()}.arrow", pools_only=self.pools_only).start()
        if not is_nested:
            native.note("run", self.run, lasting=False)
        return _ProcessRecording(recording, is_nested)

    async def teardown(self, worker: Any) -> None:
        if shared := _recordings.get(self.run):
            shared.workers.discard(worker.id)
            if not shared.workers:
                # A long trace takes a while to write, and the worker must go on answering the scheduler.
                await asyncio.to_thread(_stop, self.run)


def _stop(run: str) -> None:
    """Returns once this process's trace is written, whoever began to write it."""
    with _stopping:
        if shared := _recordings.pop(run, None):
            shared.recording.stop()
            if shared.is_nested:
                trace = load_trace(shared.recording.path)
                trace.meta.run = trace.meta.launch = run
                write_trace(trace, shared.recording.path)


def _collect(run: str, folder: Path) -> dict[str, int]:
    # When a worker dies, Dask stops waiting for the others' teardown.
    _stop(run)
    for journal in journals_in(folder):
        with suppress(OSError, TraceError):
            recover(journal)
    sizes = {}
    for file in folder.glob("*.arrow"):
        with suppress(FileNotFoundError):
            sizes[file.name] = file.stat().st_size
    return sizes


async def list_traces(run: str, parent: str | None) -> tuple[str, dict[str, int], list[str]]:
    """This host's name, the traces that it can see with their sizes, and the files of journals that are left.

    A killed worker's journal is recovered by whichever process on its host is asked first.
    """
    folder = folder_of(run, parent)
    sizes = await asyncio.to_thread(_collect, run, folder)
    return socket.gethostname(), sizes, [journal.target.name for journal in journals_in(folder)]


def read_chunk(run: str, parent: str | None, name: str, offset: int, size: int) -> bytes:
    with (folder_of(run, parent) / Path(name).name).open("rb") as file:
        file.seek(offset)
        return file.read(size)


def discard(run: str, parent: str | None, names: list[str]) -> None:
    folder = folder_of(run, parent)
    for name in names:
        (folder / Path(name).name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
