"""PyTorch's allocator settings, between their text in PYTORCH_CUDA_ALLOC_CONF and the options of a spec.

`divisions` has four bits for each of PyTorch's 16 size classes, from 1 MiB up: the log of its number of steps.
`gc` is in millionths of the limit.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Final

from allotrace.trace.metadata import TORCH_SETTINGS
from allotrace.units import GIB, MIB

SIZE_CLASSES: Final = 16
MILLION: Final = 1_000_000

_SIZES: Final = {
    "max_split": "max_split_size_mb",
    "segment": "large_segment_size_mb",
    "rounding": "max_non_split_rounding_mb",
}
_OPTION: Final = re.compile(r"(\w+):(\[[^\]]*\]|[^,]*)")


def pack_divisions(counts: Sequence[int]) -> int:
    return sum(min(max(count.bit_length() - 1, 0), 15) << 4 * index for index, count in enumerate(counts))


def unpack_divisions(packed: int) -> list[int]:
    return [1 << (packed >> 4 * index & 15) for index in range(SIZE_CLASSES)]


def recorded_options(settings: Mapping[str, str]) -> dict[str, int]:
    """What PyTorch would not have accepted is left out."""
    texts = (settings.get(name) for name in (TORCH_SETTINGS, "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    given = dict(_OPTION.findall(next(filter(None, texts), "").replace(" ", "")))
    options = {"expandable": int(given.get("expandable_segments") == "True")}
    for key, name in _SIZES.items():
        if re.fullmatch(r"[0-9]{2,7}", given.get(name, "")) and 10 * MIB < int(given[name]) * MIB <= 256 * GIB:
            options[key] = int(given[name]) * MIB
    if re.fullmatch(r"0?\.[0-9]+", threshold := given.get("garbage_collection_threshold", "")):
        options["gc"] = min(round(float(threshold) * MILLION), MILLION - 1)
    options["divisions"] = pack_divisions(_divisions(given.get("roundup_power2_divisions", "")))
    return {key: value for key, value in options.items() if value}


def _divisions(text: str) -> list[int]:
    """From `4` or `[256:1,512:2,>:4]`. A class that is skipped has none, but the first count holds below it too."""
    if re.fullmatch(r"[0-9]{1,6}", text):
        return [int(text)] * SIZE_CLASSES
    counts, last = [0] * SIZE_CLASSES, -1
    for boundary, count in re.findall(r"([0-9]{1,9}|>):([0-9]{1,6})", text):
        if boundary == ">":
            start = max(last, 0) + 1
            counts[start:] = [int(count)] * (SIZE_CLASSES - start)
            continue
        index = min(max(int(boundary).bit_length() - 1, 0), SIZE_CLASSES - 1)
        start = 0 if last < 0 else index
        counts[start : index + 1], last = [int(count)] * (index + 1 - start), index
    return counts


def setting_text(options: Mapping[str, int]) -> str:
    """The value of PYTORCH_CUDA_ALLOC_CONF."""
    parts = ["expandable_segments:True"] if options.get("expandable") else []
    parts += [f"{name}:{options[key] // MIB}" for key, name in _SIZES.items() if key in options]
    if options.get("gc"):
        parts.append(f"garbage_collection_threshold:{options['gc'] / MILLION:g}")
    if options.get("divisions"):
        counts = unpack_divisions(options["divisions"])
        listed = ",".join(f"{1 << index}:{count}" for index, count in enumerate(counts))
        parts.append(f"roundup_power2_divisions:{counts[0] if len(set(counts)) == 1 else f'[{listed}]'}")
    return ",".join(parts)
