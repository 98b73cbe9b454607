"""The client's side of a cluster's recording."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

from allotrace.compat import Self
from allotrace.dask.plugin import RecorderPlugin, discard, list_traces, read_chunk, topic_of
from allotrace.errors import TraceError, UserError
from allotrace.hooks.messages import current_folder, say, shell_path
from allotrace.multiprocess.dask_version import require_allotrace
from allotrace.terminal import plural
from allotrace.trace.arrow.reader import read_meta

CHUNK_BYTES: Final = 8 << 20

RunInProcess = Callable[..., Any]
"""Calls a function, with the arguments that follow it, in one process of the cluster."""


class ClusterRecording:
    """Records every worker of a cluster from `start` to `stop`, or for the length of a `with` block.

    Workers that join meanwhile are recorded too. Each writes to its own host, under `worker_folder` or else the
    temporary folder, and `stop` brings the traces to `folder` on the client, even if the block raised.
    """

    def __init__(
        self,
        client: Any,
        folder: str | os.PathLike[str] = "traces",
        *,
        worker_folder: str | os.PathLike[str] | None = None,
        pools_only: bool = False,
    ) -> None:
        self.folder = Path(folder).absolute()
        self.traces: list[Path] = []
        """What `stop` gathered."""
        self.problems: list[str] = []
        """A sentence for each worker whose trace is missing."""
        self._client, self._pools_only = client, pools_only
        self._parent = None if worker_folder is None else os.fspath(worker_folder)
        self._run = ""

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._run:
            raise UserError(f"the recording to {self.folder} has already been started.")
        if self._client.asynchronous:
            raise UserError("recording a cluster needs a Client that is not asynchronous. Open a second one for it.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot record to {self.folder}: {error.strerror}") from error
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise UserError(f"cannot record to {self.folder}: the folder is not writable.")
        require_allotrace(self._client)
        self._run, self.traces, self.problems = os.urandom(8).hex(), [], []
        self._client.register_plugin(RecorderPlugin(self._run, self._parent, self._pools_only))
        return self

    def stop(self) -> list[Path]:
        """Returns the traces. It raises nothing for a lost worker, so that the job's own exception is the one seen."""
        if not self._run:
            return self.traces
        try:
            # A worker that dies now must not keep us from the others' traces.
            with suppress(Exception):
                self._client.unregister_worker_plugin(topic_of(self._run))
            self._gather()
        finally:
            self._run = ""
        shown = shell_path(self.folder, _shell_folder())
        wrote = f"wrote {plural(len(self.traces), 'trace')} to {shown}. Next: allotrace check {shown}"
        for message in [*self.problems, wrote if self.traces else "no worker's trace holds a CUDA call."]:
            say(message)
        return self.traces

    def _gather(self) -> None:
        fetched: set[str] = set()
        unfinished: set[str] = set()
        hosts, reached, failures = set(), [], {}
        # On a shared host, one process must not hand over a trace that another is still finishing.
        with suppress(Exception):
            self._client.run(list_traces, self._run, self._parent, on_error="ignore")
        for run_there in self._processes():
            name = ""
            try:
                host, sizes, journals = run_there(list_traces, self._run, self._parent)
                unfinished.update(journals)
                for name in sorted(sizes.keys() - fetched):
                    self._fetch(run_there, name, sizes[name])
                    fetched.add(name)
                hosts.add(host)
                reached.append(run_there)
            except Exception as error:  # another process on that host may do better
                failures[name] = str(error)
        for run_there in reached:
            with suppress(Exception):
                run_there(discard, self._run, self._parent, sorted(fetched))
        self.traces.sort()
        try:
            workers = [report for _, report in self._client.get_events(topic_of(self._run))]
        except Exception as error:
            workers = []
            self.problems.append(f"the scheduler does not answer ({error}), so traces may be missing.")
        for report in workers:
            if "error" in report:
                self.problems.append(f"worker {report['name']} was not recorded: {report['error']}")
            elif (name := report["file"]) not in fetched and (
                name in unfinished or name in failures or report["host"] not in hosts
            ):
                why = f" ({failures[name]})" if name in failures else ""
                where = f"Look in {report['folder']} on {report['host']}."
                self.problems.append(f"the trace of worker {report['name']} could not be fetched{why}. {where}")

    def _processes(self) -> Iterator[RunInProcess]:
        """Every process that may see a trace: the workers, which see those of dead ones on their host, and this one."""

        def there(address: str, function: Callable[..., Any], *arguments: Any) -> Any:
            (result,) = self._client.run(function, *arguments, workers=[address]).values()
            return result

        def here(function: Callable[..., Any], *arguments: Any) -> Any:
            if not asyncio.iscoroutine(result := function(*arguments)):
                return result
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs a loop
                return thread.submit(asyncio.run, result).result()

        addresses = []
        with suppress(Exception):
            addresses = list(self._client.nthreads())
        yield from (partial(there, address) for address in addresses)
        yield here

    def _fetch(self, run_there: RunInProcess, name: str, size: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)  # the program may have removed it since `start`
        partial_path = self.folder / f".{os.urandom(8).hex()}.partial"
        try:
            with partial_path.open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(run_there(read_chunk, self._run, self._parent, name, offset, CHUNK_BYTES))
            if partial_path.stat().st_size != size:
                raise TraceError("it changed while it was read")
            # A worker that made no CUDA call leaves an empty trace, which is no part of the run.
            if (meta := read_meta(partial_path)).host:
                tag = "".join(c if c.isascii() and c.isalnum() else "-" for c in meta.worker.rpartition("://")[2][:60])
                self.traces.append(path := _free_name(self.folder, f"trace.worker-{tag}"))
                partial_path.rename(path)
        finally:
            partial_path.unlink(missing_ok=True)


def _free_name(folder: Path, stem: str) -> Path:
    path, number = folder / f"{stem}.arrow", 1
    while os.path.lexists(path):
        path = folder / f"{stem}.{(number := number + 1)}.arrow"
    return path


def _shell_folder() -> str:
    """The current folder, unless the program has left the one that its shell is in."""
    with suppress(OSError):
        if os.path.samefile(os.environ.get("PWD", ""), "."):
            return current_folder()
    return ""
