"""The Python that sets an allocator up in its own library."""

from collections.abc import Collection

import numpy as np

from allotrace.analysis import Analysis
from allotrace.replay.libraries import BINDINGS, binding_of
from allotrace.replay.spec import Spec
from allotrace.trace.schema import Flag


def construction(spec: Spec, variable: str = "mr", limit: int | None = None) -> list[str]:
    """With its imports. `limit` caps what it may take from CUDA."""
    return binding_of(spec).construction(spec, variable, limit)


def libraries_of(analysis: Analysis) -> set[str]:
    """Those through which the program gets its device memory."""
    blocks = analysis.blocks
    made = np.flatnonzero(
        blocks.on_device & analysis.accounts.is_programs & ((blocks.pool != 0) | blocks.has(Flag.ASYNC))
    )
    return {analysis.library_of(block) for block in made[np.unique(blocks.pool[made], return_index=True)[1]]} - {"cuda"}


def can_adopt(spec: Spec, libraries: Collection[str]) -> bool:
    return not spec.library.is_cache or spec.name in libraries


def adoption(spec: Spec, libraries: Collection[str]) -> list[str]:
    """Python that makes a program use the allocator, in its own libraries' terms where they have it."""
    if not can_adopt(spec, libraries):
        return [f"# for comparison only: this program does not allocate through {spec.name}"]
    own = [BINDINGS[name].equivalent(spec) if name in BINDINGS else [] for name in sorted(libraries, reverse=True)]
    return [line for lines in own for line in lines] if own and all(own) else binding_of(spec).adoption(spec, libraries)
