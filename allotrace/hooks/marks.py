"""Named ranges in a recording."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from allotrace.hooks.native import encode, recorder

_ids = itertools.count(1)


@contextmanager
def mark(name: str) -> Iterator[None]:
    """Name a stretch of the program, as `with mark("load"):` or `@mark("load")`. Does nothing unless recording."""
    label, number = encode(str(name)), next(_ids)
    recorder().allotrace_mark(label, number, True)
    try:
        yield
    finally:
        recorder().allotrace_mark(label, number, False)
