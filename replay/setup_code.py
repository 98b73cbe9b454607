"""The Python that sets an allocator up in its own library."""

from collections.abc import Collection

from allotrace.replay.libraries import binding_of
from allotrace.replay.spec import Spec


def construction(spec: Spec, variable: str = "mr", limit: int | None = None) -> list[str]:
    """With its imports. `limit` caps what it may take from CUDA."""
    return binding_of(spec).construction(spec, variable, limit)


def adoption(spec: Spec, libraries: Collection[str]) -> list[str]:
    """Python that makes a program use the allocator. `libraries` are those whose pools it has now."""
    if spec.library.is_cache and spec.name not in libraries:
        return [f"# for comparison only: this program does not allocate through {spec.name}"]
    return binding_of(spec).adoption(spec, libraries)
