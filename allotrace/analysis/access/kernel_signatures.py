"""What a kernel's name says about one slot of its arguments.

Argument structs have padding and unused members, which hold whatever was on the stack: often a real pointer from an
earlier launch. So a word is trusted only if the kernel's signature or known layout has a pointer there.
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

SMALL_STRUCT = 64
TORCH_LAYOUTS = (2, 4), (2, 16)
"""The first and last releases in whose headers tools/check_wheels.py found the structs laid out as they are below."""


class Trust(IntEnum):
    DOUBTFUL = 0  # never enough for an error or a warning
    LIKELY = 1  # enough for a warning
    SURE = 2


class Direction(IntEnum):
    UNKNOWN = 0
    READ = 1
    WRITE = 2


class Slot(NamedTuple):
    trust: Trust
    direction: Direction = Direction.UNKNOWN
    is_exact: bool = False  # the kernel touches the byte that the pointer points at
    needs_start: bool = False  # it counts only when it points at the start of a block


_IGNORED = Slot(Trust.DOUBTFUL)


@lru_cache(1 << 12)
def parameter_types(label: str) -> tuple[str, ...]:
    """From a demangled name; empty for an `extern "C"` kernel."""
    types, depth, end = [], 0, len(label) - 1
    for mark in reversed(list(re.finditer(r"[<>(){},]", label))) if label.endswith(")") else ():
        depth += (mark[0] in ">)}") - (mark[0] in "<({")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            types.append(label[mark.end() : end].strip())
            end = mark.start()
        if depth == 0:
            return tuple(reversed(types))
    return ()


def is_pytorchs(label: str) -> bool:
    return "at::native::" in label[:40]


def writes_last_array(label: str) -> bool:
    """CuPy's universal functions take their inputs and then their output."""
    return label == "cupy_fill" or bool(re.fullmatch(r"cupy_\w+?__\w+", label))


@lru_cache(1 << 12)
def passes_real_operands(label: str) -> bool:
    """Of NVIDIA's kernels, these are given their operands. A solver's also get addresses far outside any of them."""
    return bool(re.search(r"gemm|gemv|nvjet|cutlass|xmma|conv|fprop|[dw]grad|sdpa|fmha|fft|^(void )?cudnn", label))


def knows_torch_layouts(versions: Mapping[str, str]) -> bool:
    """True too when no version is given: without its Python package, PyTorch's blocks are not checked at all."""
    release = re.match(r"(\d{1,4})\.(\d{1,4})", versions.get("torch", ""))
    return not release or TORCH_LAYOUTS[0] <= (int(release[1]), int(release[2])) <= TORCH_LAYOUTS[1]


@lru_cache(1 << 14)
def slot_of(label: str, parameter: int, offset: int, size: int, knows_torch: bool) -> Slot:
    """`offset` is the word's, inside a parameter of `size` bytes."""
    if label.startswith("nccl"):
        return _IGNORED  # its kernels are ordered through flags in memory
    if is_pytorchs(label) and (slot := _torch_slot(label, parameter, offset, size, knows_torch)):
        # `where` loads an element only from the operand that its condition chooses.
        is_optional = slot.direction == Direction.READ and "where_kernel_impl" in label
        return slot._replace(is_exact=False) if is_optional else slot
    if label.startswith(("cupy_", "cupyx_")) and size > 8:
        # An array is its data pointer, and then a size, a shape and strides that may be left unset.
        return Slot(Trust.SURE, is_exact=writes_last_array(label)) if offset == 0 else _IGNORED
    if writes_last_array(label):
        return _IGNORED  # a scalar, which may be an address that goes into a table
    types = parameter_types(label)
    declared = types[parameter] if parameter < len(types) else "*"
    if size == 8 and "*" in declared[-12:]:
        is_const = re.search(r" const( volatile)?\*( ?(const|restrict|__restrict))*$", declared)
        return Slot(Trust.SURE, Direction.READ if is_const else Direction.UNKNOWN)
    return Slot(Trust.LIKELY, needs_start=offset > 0 and size > SMALL_STRUCT)


def _operand(index: int) -> Slot:
    return Slot(Trust.SURE, Direction.READ if index else Direction.WRITE, is_exact=True)


def _torch_slot(label: str, parameter: int, offset: int, size: int, knows_layouts: bool) -> Slot | None:
    name = label.partition("<")[0].rpartition("::")[2]
    if name in ("vectorized_elementwise_kernel", "unrolled_elementwise_kernel"):
        # A count, the functor, then the operands. The signature shows as much in any release.
        is_array = knows_layouts or "".join(parameter_types(label)[2:3]).startswith("std::array<char*")
        return _operand(offset // 8) if parameter == 2 and is_array else _IGNORED
    if not knows_layouts:
        return _IGNORED if size > SMALL_STRUCT else None
    if name == "elementwise_kernel" and "gpu_kernel_impl" in label:
        # A lambda holds an offset calculator for 25 dimensions, and then the operands.
        starts = {count: (304 + 100 * count + 7) // 8 * 8 for count in range(1, 9)}
        count = max((count for count, start in starts.items() if start + 8 * count <= size), default=0)
        return (
            _operand((offset - starts[count]) // 8) if count and 0 <= offset - starts[count] < 8 * count else _IGNORED
        )
    if name == "reduce_kernel":
        return {size - 64: _operand(1), size - 56: _operand(0)}.get(offset, _IGNORED)
    return _IGNORED if offset > 0 and size > SMALL_STRUCT else None
