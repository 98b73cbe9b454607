"""The process that the recorder starts to compact a long journal. Its stdin is the journal."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def main(path: str) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the program's pipes and sockets must close when it closes them
    # A scheduler sends these to every process of a job, which may then take its time to end.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # It then interrupts nobody, and still gets its share. With `nice`, it starves beside data loaders that fill every
    # core, and cannot take its priority back when the program's exit waits for it.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    from allotrace.trace.journal.compactor import Compactor
    from allotrace.trace.journal.open_journal import OpenJournal

    Compactor(OpenJournal(Path(path), os.dup(sys.stdin.fileno()))).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
