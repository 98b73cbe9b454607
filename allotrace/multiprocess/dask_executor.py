"""`--scheduler`: runs tasks on an existing cluster, whose workers need not share our files."""

import asyncio
import hashlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

import distributed

from allotrace.errors import UserError
from allotrace.multiprocess.dask_version import require_allotrace
from allotrace.multiprocess.tasks import Failed, Task

T = TypeVar("T")

CONNECT_SECONDS: Final = 10
NO_WORKER_SECONDS: Final = 10
"""How long a cluster may have no worker before the rest of the work is done without it."""
SENT_AT_ONCE_BYTES: Final = 1 << 30
"""The scheduler holds each file that we send until its task is done."""


class _FileNotVisible:
    """A worker's answer when it cannot see the file."""


def _fingerprint(path: Path) -> tuple[int, str] | None:
    """The size and a digest of both ends, so that a worker does not take another file of the same name for ours."""
    try:
        with path.open("rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(1 << 16)
            file.seek(max(size - (1 << 16), 0))
            return size, hashlib.sha256(head + file.read(1 << 16)).hexdigest()
    except OSError:
        return None


def _run_if_visible(task: Task[T], path: Path, fingerprint: tuple[int, str]) -> T | Failed | _FileNotVisible:
    return task.run(path) if _fingerprint(path) == fingerprint else _FileNotVisible()


def _run_on_copy(task: Task[T], content: bytes) -> T | Failed:
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        (copy := Path(folder, task.path.name)).write_bytes(content)
        return task.run(copy)


def run_on_cluster(tasks: Sequence[Task[T]], address: str) -> Generator[tuple[int, T | Failed], None, None]:
    """Yields each task's index and result as it finishes. Stops early if the cluster goes away."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    if not address.strip():
        raise UserError("--scheduler needs an address, such as tcp://10.0.0.1:8786.")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        require_allotrace(client)
        yield from _ClusterRun(client, tasks).results()


class _ClusterRun:
    """Submits each task by its path first, and again with the file's content if the worker cannot see that path."""

    def __init__(self, client: Any, tasks: Sequence[Task[Any]]) -> None:
        self._client, self._tasks = client, tasks
        self._running: dict[Any, tuple[int, int]] = {}  # the task's index, and the bytes that were sent with it
        self._to_send: list[int] = []
        # Dask blames a worker's death on every task that it held. Each gets one more try, with no other beside it.
        self._to_retry_alone: list[int] = []
        self._tried_alone: set[int] = set()
        self._last_worker_seen = time.monotonic()

    def _submit(self, number: int, sent: int, function: Any, *arguments: Any) -> None:
        key = f"allotrace-{os.urandom(16).hex()}"
        self._running[self._client.submit(function, self._tasks[number], *arguments, key=key)] = number, sent

    def results(self) -> Iterator[tuple[int, Any]]:
        for number in range(len(self._tasks)):
            yield from self._submit_by_path(number)
        while self._running or self._to_send or self._to_retry_alone:
            if not self._running and not self._to_send:
                self._tried_alone.add(number := self._to_retry_alone.pop())
                yield from self._submit_by_path(number)
            while self._to_send and sum(sent for _, sent in self._running.values()) < SENT_AT_ONCE_BYTES:
                yield from self._submit_with_content(self._to_send.pop())
            done = [future for future in self._running if future.status not in ("pending", "lost")]
            for future in done:
                yield from self._collect(future)
            if not done and not self._has_workers():
                print("allotrace: the cluster has no worker left. Doing the rest here.", file=sys.stderr)
                return
            time.sleep(0 if done else 0.1)

    def _submit_by_path(self, number: int) -> Iterator[tuple[int, Any]]:
        if fingerprint := _fingerprint(path := self._tasks[number].path):
            self._submit(number, 0, _run_if_visible, path.absolute(), fingerprint)
        else:
            yield number, self._tasks[number].run()  # which says why it cannot be read

    def _submit_with_content(self, number: int) -> Iterator[tuple[int, Any]]:
        try:
            content = self._tasks[number].path.read_bytes()
        except OSError:
            yield number, self._tasks[number].run()
        else:
            self._submit(number, len(content), _run_on_copy, content)

    def _collect(self, future: Any) -> Iterator[tuple[int, Any]]:
        number, sent = self._running.pop(future)
        try:
            result = future.result(timeout=NO_WORKER_SECONDS)
        except (TimeoutError, asyncio.TimeoutError):  # its worker died with the result, which is worked out again
            self._running[future] = number, sent
            return
        except distributed.KilledWorker:
            if number not in self._tried_alone:
                self._to_retry_alone.append(number)
                return
            result = Failed(f"{self._tasks[number].path} was given up: each worker that took it died.")
        except Exception:  # the scheduler has gone; a task without a result is done here
            return
        if isinstance(result, _FileNotVisible):
            self._to_send.append(number)
        else:
            yield number, result

    def _has_workers(self) -> bool:
        if self._client.status == "running":
            try:
                if self._client.nthreads():
                    self._last_worker_seen = time.monotonic()
            except (OSError, RuntimeError):
                return False
        return time.monotonic() - self._last_worker_seen < NO_WORKER_SECONDS
