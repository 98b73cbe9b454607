"""Ctrl-C, SIGTERM and SIGHUP: the work in progress cleans up before the process ends."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def unwinding_on_stop(stop: Callable[[], None] = _interrupt) -> Iterator[None]:
    """A stop signal calls `stop`, and reaches its earlier handler once the block has been left.

    By default SIGTERM and SIGHUP end a process without running `finally` clauses, which would leave temporary files.
    The signal is delivered however the block ends, even if a library swallowed the exception or raised another.
    """
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        received.append(number)
        stop()

    # An ignored signal, as under nohup, stays ignored. Only the main thread can set a handler.
    is_main = threading.current_thread() is threading.main_thread()
    handled = [number for number in STOP_SIGNALS if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, receive) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
