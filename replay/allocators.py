"""The allocators that a spec can name. Each has a model of the same name in models/."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Final

from allotrace.units import GIB, MIB, TIB

ALIGNMENT: Final = 256
MAX_BYTES: Final = 64 * TIB
SMALL_START: Final = 16 * MIB

Options = Mapping[str, int]


@dataclass(frozen=True)
class Allocator:
    library: str  # the module in libraries/ that sets the real one up
    options: Mapping[str, str] = field(default_factory=dict)
    """In the order that its model takes them, each with the real allocator's keyword for it, if that has one."""
    constructor: str = ""  # its class in `rmm.mr`
    is_base: bool = False  # it takes its memory from CUDA, and so ends a chain
    upstreams: tuple[str, ...] = ()  # if there are any, it runs only over these, and nothing runs over it
    aligns_sizes: bool = False
    has_max: bool = False  # its option `max` limits what it reserves, and its model can take over recorded slabs
    defaults: Options = field(default_factory=dict)
    sized_defaults: Callable[[Options, int | None, int], Options] = lambda *_: {}
    """Defaults that depend on the other options, on half the card's free bytes if known, and on the live peak."""
    exactly: Callable[[int], Options] | None = None
    """The options that give it this many bytes and no more, if it has a size of its own for `fit` to find."""
    problem: Callable[[Options], str] = lambda _: ""
    """What is wrong with these options, as a sentence; empty if nothing."""


def _pool_start(options: Options, half: int | None, _: int) -> Options:
    start = SMALL_START if half is None else half
    return {"initial": min(start, options.get("max", start))}


def _pool_problem(options: Options) -> str:
    is_too_large = options.get("initial", 0) > options.get("max", MAX_BYTES)
    return "the pool's initial size is above its max." if is_too_large else ""


def _arena_problem(options: Options) -> str:
    return "" if MIB <= options.get("size", MIB) <= TIB else "an arena's size is between 1MiB and 1TiB."


def _binning_problem(options: Options) -> str:
    smallest, largest = options["min"], options["max"]
    if smallest.bit_count() != 1 or largest.bit_count() != 1 or not ALIGNMENT <= smallest <= largest <= GIB:
        return "binning's min and max are powers of two from 256 to 1GiB, and min is not above max."
    return ""


def _fixed_problem(options: Options) -> str:
    is_too_large = options["size"] * options["blocks"] > MAX_BYTES
    return f"size times blocks is above {MAX_BYTES // TIB}TiB." if is_too_large else ""


def _torch_problem(options: Options) -> str:
    if any(options.get(key, 0) % MIB or options.get(key, GIB) <= 10 * MIB for key in ("segment", "rounding")):
        return "segment and rounding are whole numbers of MiB above 10MiB."
    segment = options.get("segment", 20 * MIB)
    if options.get("max_split", MAX_BYTES) < segment or options.get("max_split", 0) % MIB:
        return f"max_split is a whole number of MiB, at or above {segment // MIB}MiB."
    return "segment is at most 256GiB." if segment > 256 * GIB else ""


ALLOCATORS: Final = {
    "cuda": Allocator("rmm", {}, "CudaMemoryResource", is_base=True),
    "managed": Allocator("rmm", {}, "ManagedMemoryResource", is_base=True),
    "async": Allocator(
        "rmm", {"initial": "initial_pool_size"}, "CudaAsyncMemoryResource", is_base=True, aligns_sizes=True
    ),
    "pool": Allocator(
        "rmm",
        {"initial": "initial_pool_size", "max": "maximum_pool_size"},
        "PoolMemoryResource",
        aligns_sizes=True,
        has_max=True,
        sized_defaults=_pool_start,
        exactly=lambda size: {"initial": size, "max": size},  # one slab, since a pool cannot join ranges from two
        problem=_pool_problem,
    ),
    "arena": Allocator(
        "rmm",
        {"size": "arena_size"},
        "ArenaMemoryResource",
        sized_defaults=lambda _, half, peak: {"size": max(half or 2 * peak // MIB * MIB + SMALL_START, MIB)},
        exactly=lambda size: {"size": size},
        problem=_arena_problem,
    ),
    "binning": Allocator(
        "rmm",
        {"min": "min_size_exponent", "max": "max_size_exponent"},
        "BinningMemoryResource",
        defaults={"min": 256, "max": MIB},
        problem=_binning_problem,
    ),
    "fixed": Allocator(
        "rmm",
        {"size": "block_size", "blocks": "blocks_to_preallocate"},
        "FixedSizeMemoryResource",
        defaults={"size": MIB, "blocks": 128},
        problem=_fixed_problem,
    ),
    "prefetch": Allocator("rmm", {}, "PrefetchResourceAdaptor"),
    "cupy": Allocator("cupy", {"max": ""}, upstreams=("cuda", "managed"), has_max=True),
    "torch": Allocator(
        "torch",
        dict.fromkeys(("max", "max_split", "expandable", "divisions", "gc", "segment", "rounding"), ""),
        upstreams=("cuda",),
        has_max=True,
        problem=_torch_problem,
    ),
}
