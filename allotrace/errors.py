"""Failures that are not bugs of ours. They get one line and exit status 2; our own bugs get a traceback."""

import errno
import os
from collections.abc import Iterator
from typing import Final

# These libraries report a lack of memory in an exception of another type, which only its text tells apart.
_NO_MEMORY: Final = (
    "failed to map segment from shared object",  # the dynamic loader
    "cannot allocate memory",
    "cannot map zero-fill pages",
    "allocation error : not enough memory",  # zstd, through Arrow
    "std::bad_alloc",
)
_NO_THREAD: Final = ("can't start new thread", "failed to launch worker thread")  # Python, Arrow


class UserError(Exception):
    """The message says what happened, to what, and what to do next."""


class TraceError(UserError):
    """A file cannot be read as a trace."""


def exhausted_resource(error: BaseException) -> str | None:
    """What ran out, if a lack of memory caused this error or one that led to it."""
    for cause in _chain(error):
        if isinstance(cause, MemoryError) or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM):
            return "memory"
        # These quote paths and the text of traces, which could hold any words.
        if isinstance(cause, UserError | ValueError) or (isinstance(cause, OSError) and cause.errno):
            continue
        text = str(cause).lower()
        if any(words in text for words in _NO_MEMORY):
            return "memory"
        if any(words in text for words in _NO_THREAD):
            return "memory or threads"  # the system gives one error for both
    return None


def system_reason(error: OSError) -> str:
    """The system's words for the error, without the details that Arrow adds."""
    return os.strerror(error.errno) if error.errno else str(error)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
