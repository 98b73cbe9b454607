"""Names a chain of allocators: `NAME[,key=value...][:UPSTREAM]`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Final

from allotrace.analysis.model.libraries import Library, library_of_pool
from allotrace.errors import UserError
from allotrace.replay.allocators import ALIGNMENT, ALLOCATORS, MAX_BYTES, Allocator
from allotrace.replay.torch_settings import MILLION, SIZE_CLASSES, pack_divisions, unpack_divisions
from allotrace.trace.metadata import Pool
from allotrace.units import GIB, KIB, MIB, TIB, parse_bytes

MAX_DEPTH: Final = 8

_EXAMPLES: Final = {"blocks": "128", "expandable": "true", "divisions": "4", "gc": "0.8"}
_SWITCH: Final = {"true": 1, "1": 1, "yes": 1, "false": 0, "0": 0, "no": 0}


@dataclass(frozen=True)
class Spec:
    name: str
    options: Mapping[str, int] = field(default_factory=dict, hash=False)
    upstream: "Spec | None" = None  # None only for cuda, managed and async

    def __iter__(self) -> Iterator["Spec"]:
        """The chain, outermost first."""
        yield self
        yield from self.upstream or ()

    def __str__(self) -> str:
        options = (f",{key}={_spell(key, self.options[key])}" for key in self.allocator.options if key in self.options)
        is_implied = self.upstream is None or (self.upstream.name == "cuda" and self.name != "prefetch")
        return self.name + "".join(options) + ("" if is_implied else f":{self.upstream}")

    @property
    def base(self) -> str:
        return [level.name for level in self][-1]

    @property
    def pool(self) -> Pool:
        """How a trace names this allocator."""
        name = next(level.name for level in self if level.name != "prefetch")
        library = ALLOCATORS[name].library
        return Pool(library, "device" if library == name else name)

    @property
    def allocator(self) -> Allocator:
        return ALLOCATORS[self.name]

    @property
    def library(self) -> Library:
        return library_of_pool(self.pool)

    @property
    def limit(self) -> int | None:
        """The most that its own options let it reserve."""
        sizes = [
            link.options.get("max" if link.allocator.has_max else "size")
            for link in self
            if link.allocator.has_max or link.name == "arena"
        ]
        return min(filter(None, sizes), default=None)

    def having(self, **options: int) -> "Spec":
        return replace(self, options={**self.options, **options})

    def sized(self, free_bytes: int | None, peak_live_bytes: int) -> "Spec":
        """With every default spelled out, for a card with that much free; None is a card of unknown size."""
        # RMM starts with half the card. In managed memory that much can stall it, and it is seldom meant.
        half = None if free_bytes is None or self.base == "managed" else _aligned_down(free_bytes // 2)
        sized = self.allocator.sized_defaults(self.options, half, peak_live_bytes)
        options = {**self.allocator.defaults, **sized, **self.options}
        return Spec(self.name, options, self.upstream and self.upstream.sized(free_bytes, peak_live_bytes))


def parse_spec(text: str) -> Spec:
    """Read `prefetch:pool,max=1GiB:managed`. A chain that names no base ends in `cuda`."""
    try:
        levels = [_level(part) for part in text.split(":")]
        if len(levels) > MAX_DEPTH:
            raise UserError(f"a chain has at most {MAX_DEPTH} allocators.")
        spec = levels.pop() if levels[-1].allocator.is_base else Spec("cuda")
        for level in reversed(levels):
            _check_stacking(level, spec)
            spec = replace(level, upstream=spec)
    except UserError as error:
        raise UserError(f"bad allocator {text!r}: {error}") from None
    return spec


def _level(text: str) -> Spec:
    name, *pairs = (word.strip() for word in text.split(","))
    name = name.lower()
    if name not in ALLOCATORS:
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, ALLOCATORS, 1))
        raise UserError(f"there is no allocator named {name!r}.{guess} The names are {', '.join(ALLOCATORS)}.")
    allocator = ALLOCATORS[name]
    options: dict[str, int] = {}
    for pair in pairs:
        key, equals, value = (word.strip() for word in pair.partition("="))
        key = key.lower()
        if key not in allocator.options:
            raise UserError(f"{name} has no option {key!r}. It takes {', '.join(allocator.options) or 'none'}.")
        if not equals or key in options:
            raise UserError(f"give {key} one value, as in {key}={_EXAMPLES.get(key, '1GiB')}.")
        options[key] = _value(key, value)
    if allocator.aligns_sizes:
        options = {key: _aligned_down(value) for key, value in options.items()}
    if problem := allocator.problem({**allocator.defaults, **options}):
        raise UserError(problem)
    return Spec(name, options)


def _value(key: str, text: str) -> int:
    if key == "expandable":
        if text.lower() not in _SWITCH:
            raise UserError("expandable is true or false.")
        return _SWITCH[text.lower()]
    if key == "gc":
        if not re.fullmatch(r"0?\.[0-9]{1,6}", text):
            raise UserError("gc is a share of the limit, between 0 and 1.")
        return round(float(text) * MILLION)
    if key == "divisions":
        counts = [int(count) for count in text.split("/")] if re.fullmatch(r"[0-9]{1,4}(/[0-9]{1,4})*", text) else [0]
        if len(counts) > SIZE_CLASSES or any(count.bit_count() != 1 for count in counts):
            raise UserError("divisions is a power of two, or one for each size from 1MiB up, as in 8/8/4.")
        return pack_divisions(counts + counts[-1:] * (SIZE_CLASSES - len(counts)))
    if key == "blocks":
        if not (text.isascii() and text.isdigit() and len(text) < 8 and 0 < int(text) <= 1 << 20):
            raise UserError(f"blocks is a count from 1 to {1 << 20}.")
        return int(text)
    size = parse_bytes(text)
    if size > MAX_BYTES or (size == 0 and key != "initial"):
        raise UserError(f"{key} must be above 0 and at most {exact_bytes(MAX_BYTES)}.")
    return size


def _check_stacking(level: Spec, upstream: Spec) -> None:
    if level.allocator.is_base:
        raise UserError(f"{level.name} takes its memory from CUDA, so it ends the chain: write pool:{level.name}.")
    if upstream.allocator.upstreams:
        raise UserError(f"{upstream.name} cannot be the upstream of another allocator.")
    if (allowed := level.allocator.upstreams) and upstream.name not in allowed:
        raise UserError(f"{level.name} runs only over {' or '.join(allowed)}.")


def exact_bytes(count: int) -> str:
    """`1536MiB`: the shortest spelling that reads back as the same number."""
    units = ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    return next((f"{count // unit}{name}" for unit, name in units if count and count % unit == 0), str(count))


def _spell(key: str, value: int) -> str:
    if key == "expandable":
        return str(bool(value)).lower()
    if key == "gc":
        return f"{value / MILLION:.6f}".rstrip("0").ljust(3, "0")
    if key == "divisions":
        counts = unpack_divisions(value)
        while len(counts) > 1 and counts[-1] == counts[-2]:
            counts.pop()
        return "/".join(map(str, counts))
    return str(value) if key == "blocks" else exact_bytes(value)


def _aligned_down(size: int) -> int:
    return size - size % ALIGNMENT
