"""Names a chain of allocators: `NAME[,key=value...][:UPSTREAM]`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Final

from allotrace.errors import UserError
from allotrace.trace.metadata import Pool
from allotrace.units import GIB, KIB, MIB, TIB, parse_bytes

OPTIONS: Final[dict[str, tuple[str, ...]]] = {
    "cuda": (),
    "managed": (),
    "async": ("initial",),
    "pool": ("initial", "max"),
    "arena": ("size",),
    "binning": ("min", "max"),
    "fixed": ("size", "blocks"),
    "prefetch": (),
    "cupy": ("max",),
    "torch": ("max", "max_split", "expandable"),
}
"""Each allocator's options. replay/models/simulate.cpp takes both the names and the options in this order."""

BASES: Final = ("cuda", "managed", "async")
ALIGNMENT: Final = 256
MAX_BYTES: Final = 64 * TIB
MAX_DEPTH: Final = 8

_DEFAULTS: Final = {"binning": {"min": 256, "max": MIB}, "fixed": {"size": MIB, "blocks": 128}}
_SWITCH: Final = {"true": 1, "1": 1, "yes": 1, "false": 0, "0": 0, "no": 0}
_SMALL_START: Final = 16 * MIB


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
        options = (f",{key}={_spell(key, self.options[key])}" for key in OPTIONS[self.name] if key in self.options)
        is_implied = self.upstream is None or (self.upstream.name == "cuda" and self.name != "prefetch")
        return self.name + "".join(options) + ("" if is_implied else f":{self.upstream}")

    @property
    def base(self) -> str:
        return [level.name for level in self][-1]

    @property
    def pool(self) -> Pool:
        """How a trace names this allocator."""
        name = next(level.name for level in self if level.name != "prefetch")
        return Pool(name, "device") if name in ("cupy", "torch") else Pool("rmm", name)

    def having(self, **options: int) -> "Spec":
        return replace(self, options={**self.options, **options})

    def sized(self, free_bytes: int | None, peak_live_bytes: int) -> "Spec":
        """With every default spelled out, for a card with that much free; None is a card of unknown size."""
        options = {**_DEFAULTS.get(self.name, {}), **self.options}
        # RMM starts with half the card. In managed memory that much can stall it, and it is seldom meant.
        half = None if free_bytes is None or self.base == "managed" else _aligned_down(free_bytes // 2)
        if self.name == "pool":
            start = half if half is not None else _SMALL_START
            options.setdefault("initial", min(start, options.get("max", start)))
        elif self.name == "arena":
            options.setdefault("size", max(half or 2 * peak_live_bytes // MIB * MIB + _SMALL_START, MIB))
        return Spec(self.name, options, self.upstream and self.upstream.sized(free_bytes, peak_live_bytes))


def parse_spec(text: str) -> Spec:
    """Read `prefetch:pool,max=1GiB:managed`. A chain that names no base ends in `cuda`."""
    try:
        levels = [_level(part) for part in text.split(":")]
        if len(levels) > MAX_DEPTH:
            raise UserError(f"a chain has at most {MAX_DEPTH} allocators.")
        spec = levels.pop() if levels[-1].name in BASES else Spec("cuda")
        for level in reversed(levels):
            _check_stacking(level, spec)
            spec = replace(level, upstream=spec)
    except UserError as error:
        raise UserError(f"bad allocator {text!r}: {error}") from None
    return spec


def _level(text: str) -> Spec:
    name, *pairs = (word.strip() for word in text.split(","))
    name = name.lower()
    if name not in OPTIONS:
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, OPTIONS, 1))
        raise UserError(f"there is no allocator named {name!r}.{guess} The names are {', '.join(OPTIONS)}.")
    options: dict[str, int] = {}
    for pair in pairs:
        key, equals, value = (word.strip() for word in pair.partition("="))
        key = key.lower()
        if key not in OPTIONS[name]:
            raise UserError(f"{name} has no option {key!r}. It takes {', '.join(OPTIONS[name]) or 'none'}.")
        if not equals or key in options:
            raise UserError(f"give {key} one value, as in {key}={_spell(key, 128 if key == 'blocks' else GIB)}.")
        options[key] = _value(key, value)
    if name in ("pool", "async"):
        options = {key: _aligned_down(value) for key, value in options.items()}
    _check_options(name, {**_DEFAULTS.get(name, {}), **options})
    return Spec(name, options)


def _value(key: str, text: str) -> int:
    if key == "expandable":
        if text.lower() not in _SWITCH:
            raise UserError("expandable is true or false.")
        return _SWITCH[text.lower()]
    if key == "blocks":
        if not (text.isascii() and text.isdigit() and len(text) < 8 and 0 < int(text) <= 1 << 20):
            raise UserError(f"blocks is a count from 1 to {1 << 20}.")
        return int(text)
    size = parse_bytes(text)
    if size > MAX_BYTES or (size == 0 and key != "initial"):
        raise UserError(f"{key} must be above 0 and at most {exact_bytes(MAX_BYTES)}.")
    return size


def _check_options(name: str, options: dict[str, int]) -> None:
    if name == "pool" and options.get("initial", 0) > options.get("max", MAX_BYTES):
        raise UserError("the pool's initial size is above its max.")
    if name == "arena" and not MIB <= options.get("size", MIB) <= TIB:
        raise UserError("an arena's size is between 1MiB and 1TiB.")
    if name == "fixed" and options["size"] * options["blocks"] > MAX_BYTES:
        raise UserError(f"size times blocks is above {exact_bytes(MAX_BYTES)}.")
    if name == "binning":
        smallest, largest = options["min"], options["max"]
        if smallest.bit_count() != 1 or largest.bit_count() != 1 or not ALIGNMENT <= smallest <= largest <= GIB:
            raise UserError("binning's min and max are powers of two from 256 to 1GiB, and min is not above max.")
    if "max_split" in options and (options["max_split"] <= 20 * MIB or options["max_split"] % MIB):
        raise UserError("max_split is a whole number of MiB above 20MiB.")
    if "max_split" in options and options.get("expandable"):
        raise UserError("choose either max_split or expandable.")


def _check_stacking(level: Spec, upstream: Spec) -> None:
    if level.name in BASES:
        raise UserError(f"{level.name} takes its memory from CUDA, so it ends the chain: write pool:{level.name}.")
    if upstream.name in ("cupy", "torch"):
        raise UserError(f"{upstream.name} cannot be the upstream of another allocator.")
    allowed = {"cupy": ("cuda", "managed"), "torch": ("cuda",)}.get(level.name)
    if allowed and upstream.name not in allowed:
        raise UserError(f"{level.name} runs only over {' or '.join(allowed)}.")


def exact_bytes(count: int) -> str:
    """`1536MiB`: the shortest spelling that reads back as the same number."""
    units = ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    return next((f"{count // unit}{name}" for unit, name in units if count and count % unit == 0), str(count))


def _spell(key: str, value: int) -> str:
    if key == "expandable":
        return str(bool(value)).lower()
    return str(value) if key == "blocks" else exact_bytes(value)


def _aligned_down(size: int) -> int:
    return size - size % ALIGNMENT
