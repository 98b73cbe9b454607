"""The rules. Every public module here has a `find(analysis)` that yields findings."""

import pkgutil
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from allotrace.analysis.findings.finding import Finding

# These need much memory for a moment, and no order, so they run before the tables of accesses are made.
_FIRST = ("invalid_free", "leak")


def all_rules() -> list[Callable[[Any], Iterator[Finding]]]:
    names = {module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")}
    ordered = sorted(names, key=lambda name: (name not in _FIRST, name))
    return [import_module(f"{__name__}.{name}").find for name in ordered]
