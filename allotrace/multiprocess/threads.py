"""Shares work between other threads and one that has more to do with each result."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


def as_ready(
    works: Sequence[Callable[[], T]], helpers: int, stop: threading.Event
) -> Generator[tuple[int, T], None, None]:
    """Each work's index and result. The caller's thread does one itself whenever it would otherwise wait.

    Close the generator. That sets `stop`, which the works must heed, since it waits for those that have begun.
    """
    if helpers < 1 or len(works) < 2:
        yield from ((index, work()) for index, work in enumerate(works))
        return
    pool = ThreadPoolExecutor(helpers)
    try:
        left = {pool.submit(work): index for index, work in enumerate(works[1:], 1)}
        yield 0, works[0]()
        while left:
            if done := next((future for future in left if future.done()), None):
                yield left.pop(done), done.result()
            elif taken := next((future for future in left if future.cancel()), None):
                yield (index := left.pop(taken)), works[index]()
            else:
                wait(left, return_when=FIRST_COMPLETED)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
