"""Tells a dangling pointer from an address that has since gone to something that is no block.

Once CUDA unmaps a block, the host's heap or a module's variable can move in, and neither makes an event.
"""

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Memory, PointerFlag


def is_copy_of_new_owner(blocks: Blocks, freed: Rows, memory: NDArray[np.uint8], succeeded: Mask) -> Mask:
    """For sides of copies that start in these freed blocks. CUDA refuses a copy on memory that it has freed."""
    was_taken = _was_given_back(blocks, freed) & succeeded & (memory != Memory.UNMAPPED)
    return np.asarray(was_taken | _has_other_memory(blocks, freed, memory))


def is_pointer_of_new_owner(blocks: Blocks, freed: Rows, pointers: NDArray[np.void]) -> Mask:
    """For launches' pointers into these freed blocks."""
    # CUDA knows the address, and not from us: a module's variable has moved in. Small blocks share a mapping, though,
    # which stays after one of them is freed, so a pointer to the very start still dangles.
    is_variable = pointers["flags"] & np.uint8(PointerFlag.UNSEEN) != 0
    is_variable &= (blocks.pool[freed] == 0) | _was_given_back(blocks, freed)
    is_variable &= pointers["address"] != blocks.address[freed]
    return np.asarray(is_variable | _has_other_memory(blocks, freed, pointers["memory"]))


def _has_other_memory(blocks: Blocks, freed: Rows, memory: NDArray[np.uint8]) -> Mask:
    is_same = (memory == blocks.memory[freed]) & ~(_was_given_back(blocks, freed) & (memory == Memory.PAGEABLE))
    return np.asarray((memory != Memory.UNMAPPED) & (memory != Memory.UNKNOWN) & ~is_same)


def _was_given_back(blocks: Blocks, freed: Rows) -> Mask:
    """Whether the call that freed the block unmapped it: cudaFree, or a resource that passes each free on to that."""
    outer = np.where(blocks.took_slab_along(freed), blocks.parent[freed], freed)
    return np.asarray((blocks.pool[outer] == 0) & (blocks.stream[outer] == NONE))
