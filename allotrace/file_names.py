"""Gives a file a name without overwriting the one that has it."""

import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

LOCK_SECONDS = 5


def beside(path: Path, tag: str) -> Path:
    """`trace.arrow` becomes `trace.<tag>.arrow`."""
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


@contextmanager
def naming_in(folder: Path) -> Iterator[None]:
    """Locks the folder, where its file system allows, so that two processes do not choose the same name."""
    with ExitStack() as held:
        with suppress(OSError):
            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            deadline = time.monotonic() + LOCK_SECONDS  # `flock . python app.py` holds it for good
            while not try_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.01)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def link_new(source: Path, name: Path) -> bool:
    """Give `source` that name, unless it is taken."""
    try:
        os.link(source, name)
    except FileExistsError:
        return False
    except FileNotFoundError:
        raise
    except OSError:  # this file system has no hard links
        if os.path.lexists(name):
            return False
        source.rename(name)
    return True


def earlier_names(path: Path) -> Iterator[Path]:
    return (beside(path, f"earlier-{number}") for number in itertools.count(1))


def set_aside(source: Path, path: Path) -> Path:
    """Renames `source` to the first free `<path>.earlier-N`, in one step, so that a kill cannot lose it."""
    return source.rename(next(name for name in earlier_names(path) if not os.path.lexists(name)))
