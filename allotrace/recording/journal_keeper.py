"""Keeps a run's journals open, so that one survives a program that removes it and is then killed."""

import os
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Final

from allotrace.compat import Self
from allotrace.file_names import try_lock
from allotrace.hooks import native
from allotrace.hooks.environment import Run
from allotrace.hooks.messages import say
from allotrace.trace.journal.recovery import JournalFile

MOST_OPEN: Final = 512
"""Well under the usual limit on descriptors, since writing the traces needs some too."""
_MESSAGE_BYTES: Final = 1 << 14


class JournalKeeper:
    """Receives what native/recorder/journal/restore.cpp sends. On leaving, puts back the journals that are gone."""

    def __init__(self, run: Run) -> None:
        self.saw_cuda = False
        """Whether any process of the run had an event to record."""
        self._run = run
        self._open: dict[Path, int] = {}
        self._name = f"allotrace-{os.urandom(8).hex()}"
        # An abstract address, which no clearing of folders removes.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self._name}")
        self._receiver = threading.Thread(target=self._receive, daemon=True)

    def environment(self) -> dict[str, str]:
        return {"ALLOTRACE_KEEPER": self._name}

    def __enter__(self) -> Self:
        self._receiver.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.shutdown(socket.SHUT_RD)
        self._receiver.join()
        self._socket.close()
        for path, descriptor in self._open.items():
            if (
                not path.exists()
                and _writer_is_dead(descriptor)
                and (error := native.restore_journal(descriptor, path))
            ):
                say(f"{path} was moved or removed, and cannot be put back: {os.strerror(error)}.")
            os.close(descriptor)

    def _receive(self) -> None:
        while (message := socket.recv_fds(self._socket, _MESSAGE_BYTES, 1))[0]:
            run, _, path = os.fsdecode(message[0]).partition("\0")
            descriptors, file = message[1], JournalFile.named(Path(path))
            # Any user can send here, but only the run's processes know its name.
            if run.startswith(f"{self._run.name}:") and file and file.target == Path(self._run.target):
                self.saw_cuda = True
                if descriptors and file.path in self._open:
                    os.close(self._open.pop(file.path))
                if descriptors and len(self._open) < MOST_OPEN:
                    self._open[file.path] = descriptors.pop()
            for descriptor in descriptors:
                os.close(descriptor)


def _writer_is_dead(descriptor: int) -> bool:
    """One that outlives the command puts its journal back itself."""
    with suppress(OSError):  # not every file system has locks
        return try_lock(descriptor)
    return True
