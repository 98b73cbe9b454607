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
    is_indexed: bool = False  # it touches some bytes from that one on, which its data choose
    is_dense: bool = False  # it touches as many different elements as the launch's count
    is_table: bool = False  # it points at pointers, so the kernel may write only through those


class Entry(NamedTuple):
    """What the recorder found of a word in one of PyTorch's lists of tensors, which the launch uses."""

    list_number: int
    is_resumed: bool


_IGNORED = Slot(Trust.DOUBTFUL)
_READ, _WRITTEN = (Slot(Trust.SURE, way, is_exact=True) for way in (Direction.READ, Direction.WRITE))
_GATHERED, _SCATTERED = (Slot(Trust.SURE, way, is_indexed=True) for way in (Direction.READ, Direction.WRITE))
_INDICES = dict.fromkeys(range(632, 832, 8), _READ)  # one for each of 25 dimensions, or null

TORCH_LAMBDAS: dict[tuple[str, int], dict[int, Slot]] = {
    ("_cuda_scatter_gather_internal_kernel<true,", 664): {608: _READ, 632: _SCATTERED, 656: _READ},
    ("_cuda_scatter_gather_internal_kernel<false,", 664): {608: _READ, 632: _WRITTEN, 656: _GATHERED},
    ("_cuda_scatter_fill_internal_kernel<", 560): {504: _READ, 528: _SCATTERED},
    ("index_kernel_impl<", 1240): {608: _WRITTEN, 616: _GATHERED, **_INDICES},
    ("index_put_kernel_impl<", 1240): {608: _SCATTERED, 616: _READ, **_INDICES},
    ("index_fill_kernel_impl<", 544): {504: _SCATTERED, 512: _READ},
    ("index_copy_kernel_impl<", 648): {608: _SCATTERED, 616: _READ, 624: _READ},
    ("flip_kernel_impl<", 520): {504: _WRITTEN, 512: _READ},
    ("take_kernel(", 944): {504: _WRITTEN, 512: _READ, 936: _GATHERED},
    ("put_kernel(", 944): {504: _READ, 512: _READ, 936: _SCATTERED},
    ("put_kernel(", 952): {504: _READ, 512: _READ, 944: _SCATTERED},
    ("_unfold_backward_internal_kernel<", 672): {608: _WRITTEN, 616: _READ, 624: _READ},
    ("_compute_linear_combination_internal_kernel<", 648): {608: _WRITTEN, 616: _READ, 624: _READ},
    ("unpack_pivots_cuda_kernel(", 528): {504: _SCATTERED, 512: _READ},
}
"""The operands' offsets in a kernel's lambda, by the function that defines it and by its size.

A lambda holds an offset calculator, and then the rest of what it captures in the order of first use. These are in no
header, so one of another size is passed over.
"""

FOREACH_FUNCTORS = r"(?:(?:Unary|Binary|Ternary|Pointwise)Op\w*|Zero|Copy)Functor"
"""The last template argument of each is the number of the list that it writes. It reads the others."""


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
def slot_of(label: str, parameter: int, offset: int, size: int, knows_torch: bool, entry: Entry | None = None) -> Slot:
    """`offset` is the word's, inside a parameter of `size` bytes."""
    if entry and knows_torch:
        listed = _listed_slot(label, entry.list_number)
        return listed._replace(is_exact=False, is_indexed=True) if entry.is_resumed and listed.is_exact else listed
    if label.startswith("nccl"):
        return _IGNORED  # its kernels are ordered through flags in memory
    if parameter == 1 and label.startswith("void (anonymous namespace)::elementwise_kernel_with_index<"):
        return _IGNORED  # the lambda of `arange` and its kin holds numbers, and padding
    if is_pytorchs(label) and (slot := _torch_slot(label, parameter, offset, size, knows_torch)):
        # `where` loads an element only from the operand that its condition chooses.
        is_optional = slot.direction == Direction.READ and "where_kernel_impl" in label
        return slot._replace(is_exact=False, is_dense=False) if is_optional else slot
    if label.startswith(("cupy_", "cupyx_")) and size > 8:
        # An array is its data pointer, and then a size, a shape and strides that may be left unset.
        return Slot(Trust.SURE, is_exact=writes_last_array(label)) if offset == 0 else _IGNORED
    if writes_last_array(label):
        return _IGNORED  # a scalar, which may be an address that goes into a table
    types = parameter_types(label)
    declared = types[parameter] if parameter < len(types) else "*"
    if size == 8 and "*" in declared[-12:]:
        is_const = re.search(r" const( volatile)?\*( ?(const|restrict|__restrict))*$", declared)
        return Slot(Trust.SURE, Direction.READ if is_const else Direction.UNKNOWN, is_table="**" in declared[-12:])
    return Slot(Trust.LIKELY, needs_start=offset > 0 and size > SMALL_STRUCT)


def _listed_slot(label: str, number: int) -> Slot:
    """Of a tensor in the list with this number."""
    if "CatArrayBatchedCopy" in label or re.search(r"::Lp(Norm|Max)Functor<", label):
        return _READ
    if "TensorListAddresses" in label:
        return _WRITTEN
    if functor := re.search(rf"::{FOREACH_FUNCTORS}<(?:[^<>]|<[^<>]*>)*, (\d)>", label):
        return _WRITTEN if number == int(functor[1]) else _READ
    if fused := re.search(r"Metadata<(\d)>, [^<]*::Fused(Adam|Adagrad|Sgd)MathFunctor", label):
        # Parameters, gradients, states, and after those the steps. Gradients are written only to unscale them.
        return _READ if number == 1 or number >= int(fused[1]) else _WRITTEN
    return _IGNORED


def _operand(index: int, is_dense: bool = False) -> Slot:
    return (_READ if index else _WRITTEN)._replace(is_dense=is_dense)


def _torch_slot(label: str, parameter: int, offset: int, size: int, knows_layouts: bool) -> Slot | None:
    name = label.partition("<")[0].rpartition("::")[2]
    if name in ("vectorized_elementwise_kernel", "unrolled_elementwise_kernel"):
        # A count, the functor, then the operands. The signature shows as much in any release.
        is_array = knows_layouts or "".join(parameter_types(label)[2:3]).startswith("std::array<char*")
        # The unrolled kernel's inputs may be broadcast, as the strided one's may.
        is_dense = offset == 0 or name.startswith("vectorized")
        return _operand(offset // 8, is_dense) if parameter == 2 and is_array else _IGNORED
    if not knows_layouts:
        return _IGNORED if size > SMALL_STRUCT else None
    if name == "elementwise_kernel" and "gpu_kernel_impl" in label:
        # A lambda holds an offset calculator for 25 dimensions, and then the operands.
        starts = {count: (304 + 100 * count + 7) // 8 * 8 for count in range(1, 9)}
        count = max((count for count, start in starts.items() if start + 8 * count <= size), default=0)
        index = (offset - starts[count]) // 8 if count else -1
        return _operand(index, is_dense=index == 0) if 0 <= index < count else _IGNORED
    if name == "reduce_kernel":
        scratch = dict.fromkeys((size - 32, size - 24), _SCATTERED)  # null, unless several blocks share an output
        return {size - 64: _READ, size - 56: _WRITTEN, **scratch}.get(offset, _IGNORED)
    if name == "distribution_elementwise_grid_stride_kernel" and parameter == 3:
        # The output comes first, or after an offset calculator.
        return _operand(0, is_dense=True) if offset == (408 if size > 408 else 0) else _IGNORED
    if name.startswith("CatArrayBatchedCopy") and parameter == 0:
        return Slot(Trust.SURE, Direction.WRITE)
    if name.endswith(("elementwise_kernel", "elemwise_kernel")) and parameter == 1:
        for (function, known_size), slots in TORCH_LAMBDAS.items():
            if size == known_size and f"::{function}" in label:
                return slots.get(offset, _IGNORED)
    return _IGNORED if offset > 0 and size > SMALL_STRUCT else None
