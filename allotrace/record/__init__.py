"""The part of allotrace that runs inside the traced program: its start-up hook and the allocator adaptors.

Everything here imports as little as it can, since the program pays for it.
"""

import sys
from types import ModuleType


class _Callable(ModuleType):
    """`allotrace.record` names both this package and the context manager."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        from allotrace.recording import Recording

        return Recording(*args, **kwargs)  # type: ignore[arg-type]


sys.modules[__name__].__class__ = _Callable
