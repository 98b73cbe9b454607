"""Checks that a Dask cluster can run our functions."""

from typing import Any

from allotrace.errors import UserError
from allotrace.version import __version__


def require_allotrace(client: Any) -> None:
    """Functions and results travel by pickle, so every worker needs the same release as this process."""

    # A local function is pickled by value, so it also runs on a worker that lacks allotrace.
    def version() -> str:
        try:
            return __import__("allotrace").__version__  # type: ignore[no-any-return]
        except ImportError:
            return ""

    for address, found in client.run(version, on_error="ignore").items():
        if found != __version__:
            has = f"allotrace {found}" if found else "no allotrace"
            raise UserError(f"the worker at {address} has {has}. Install allotrace {__version__} on every worker.")
