"""The process that the recorder starts to compact a long journal. Its stdin is the journal."""

import os
import signal
import sys
from pathlib import Path
from typing import Final

NICENESS: Final = 10
"""Not the lowest priority: the program's exit waits for the last batch."""


def main(path: str) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the program's pipes and sockets must close when it closes them
    # A scheduler sends these to every process of a job, which may then take its time to end.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.nice(NICENESS)

    from allotrace.trace.journal.compactor import Compactor
    from allotrace.trace.journal.open_journal import OpenJournal

    Compactor(OpenJournal(Path(path), os.dup(sys.stdin.fileno()))).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
