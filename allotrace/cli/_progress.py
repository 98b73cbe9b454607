"""A progress bar on stderr. It shows only on a terminal, only once work has taken a while, and leaves nothing."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from allotrace.terminal import console, printable

DELAY: Final = 0.5


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done. Before its first call, and at 1, the bar only pulses."""
    if not (sys.stderr and sys.stderr.isatty() and (terminal := console(stderr=True)).is_interactive):
        yield lambda _: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=terminal, transient=True, redirect_stdout=False)
    number = bar.add_task(printable(title), total=None)

    def advance(fraction: float) -> None:
        bar.tasks[number].total = 1 if fraction < 1 else None
        bar.update(number, completed=fraction)

    (timer := threading.Timer(DELAY, bar.start)).start()
    try:
        yield advance
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
