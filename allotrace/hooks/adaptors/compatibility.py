"""What an adaptor does about a release of its library that it cannot hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from allotrace.hooks import native


class UnknownVersionError(Exception):
    """The library is not built the way that its adaptor relies on."""


@contextmanager
def notice_on_failure(what: str, library: ModuleType) -> Iterator[None]:
    """Turns an adaptor's exception into a notice, so that the program's import or first CUDA call still succeeds."""
    try:
        yield
    except Exception as error:
        version = getattr(library, "__version__", "of unknown version")
        message = f"cannot see inside {what} of {library.__name__} {version} ({error}). Its CUDA calls are recorded."
        native.notice(message)
        native.note("notice", message)


def release(library: ModuleType) -> tuple[int, int]:
    major, minor = str(library.__version__).split(".")[:2]
    return int(major), int(minor)
