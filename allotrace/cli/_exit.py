"""How a command ends when it fails. Status 1 means findings, so no failure may leave with it."""

import errno
import os
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, Final, NoReturn, TextIO, cast

import typer

from allotrace.errors import UserError, exhausted_resource, system_reason
from allotrace.terminal import printable
from allotrace.units import MIB, format_bytes

CANNOT_RUN: Final = 2
INTERNAL_ERROR: Final = os.EX_SOFTWARE
INTERRUPTED: Final = 130

_OUR_MISTAKES: Final = (None, errno.EBADF, errno.EFAULT, errno.EINVAL)
# With the least in which NumPy and Arrow can load. Below that, OpenBLAS ends the process itself, with status 1.
_MEMORY_LIMITS: Final = ((resource.RLIMIT_DATA, "ulimit -d", 64 * MIB), (resource.RLIMIT_AS, "ulimit -v", 192 * MIB))


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Turns an exception into a message and an exit status."""
    try:
        yield
    except (typer.Exit, typer.BadParameter):
        raise
    except Exception as error:
        if _was_interrupted(error):
            raise KeyboardInterrupt from None
        if exhausted := exhausted_resource(error):
            _fail_for_lack_of(exhausted)
        if (cause := _cause_of(error)) is None:
            traceback.print_exc()
            print("allotrace: this is a bug in allotrace. Please report it with the lines above.", file=sys.stderr)
            sys.exit(INTERNAL_ERROR)
        _fail(cause)


def _fail(cause: str) -> NoReturn:
    print(f"allotrace: {printable(cause)}", file=sys.stderr)
    sys.exit(CANNOT_RUN)


def _was_interrupted(error: BaseException | None) -> bool:
    """An import or a callback that Ctrl-C cuts short may raise another error in its place."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def _cause_of(error: Exception) -> str | None:
    """One line, or None for a bug of ours."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno not in _OUR_MISTAKES:
        if error.filename is None and error.errno == errno.ENOENT and _working_folder_is_gone():
            return "the current folder has been deleted. Change to another."
        return system_reason(error) if error.filename is None else f"{error.filename}: {system_reason(error)}"
    return None


def _working_folder_is_gone() -> bool:
    with suppress(FileNotFoundError):
        return not os.getcwd()
    return True


def check_memory_limits() -> None:
    if any(0 <= resource.getrlimit(kind)[0] < least for kind, _, least in _MEMORY_LIMITS):
        _fail_for_lack_of("memory")


def _fail_for_lack_of(exhausted: str) -> NoReturn:
    advice = "Use a machine with more, or a shorter trace."
    for kind, command, _ in _MEMORY_LIMITS:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            advice = f"This process is limited to {format_bytes(limit)}: raise `{command}`, or use a shorter trace."
    print(f"allotrace: ran out of {exhausted}. {advice}", file=sys.stderr, flush=True)
    os._exit(CANNOT_RUN)  # a library that was left half loaded may crash in Python's shutdown


class _GuardedStream:
    """After a write fails, the rest of the text is dropped and the command goes on to its verdict."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            # Python flushes the stream again as it exits, and a failure then would change the status.
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def guarded_streams() -> Iterator[None]:
    """A reader that has gone, as `| head` does, changes nothing. Any other loss of stdout is a failure."""
    out, err = (stream and _GuardedStream(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        try:
            yield
        except SystemExit as end:
            if out:
                out.flush()
                if out.error and not isinstance(out.error, BrokenPipeError) and end.code in (0, 1, None):
                    _fail(f"cannot write to standard output: {system_reason(out.error)}")
            raise
