"""Finds the files that each rank of a PyTorch job left in one folder, among checkpoints and settings."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from allotrace.errors import TraceError
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.importers.torch_snapshot import PICKLE_MAGICS

_SNAPSHOT_KEYS: Final = re.compile(
    r"device_traces|total_size.{0,4000}(?:segment_type|blocks|stream)|segment_pool_id", re.S
)
_PROFILE_KEYS: Final = re.compile(r'"(?:traceEvents|deviceProperties)"')
_PICKLE, _JSON, _PAGE, _PROFILE = range(4)
"""A job may leave several kinds for each rank. The earliest kind here that a folder has is taken."""


def rank_files(files: Sequence[Path]) -> dict[Path, str]:
    """The snapshots or profiles among `files`, with a name for each: `rank 3` if each has a rank of its own."""
    names = {file.name for file in files}
    files = [file for file in files if not (file.suffix == ".gz" and file.stem in names)]
    heads = {file: _head(file) for file in files}
    kinds = {file: kind for file, head in heads.items() if (kind := _kind(*head)) is not None}
    best = min(kinds.values(), default=None)
    # A rank that died while it wrote leaves a file that only its name gives away. It must be missed aloud.
    patterns = {_pattern(file) for file, kind in kinds.items() if kind == best}
    ranks = {file: _rank(file, heads[file][1]) for file in files if _pattern(file) in patterns}
    are_distinct = None not in ranks.values() and len(set(ranks.values())) == len(ranks)
    return {file: f"rank {rank}" if are_distinct else file.name for file, rank in ranks.items()}


def _head(file: Path) -> tuple[bytes, str]:
    with suppress(OSError, TraceError), file.open("rb") as opened:
        source = InputStream(file, opened, None)
        return source.head, source.text_head.lstrip()
    return b"", ""


def _kind(head: bytes, text: str) -> int | None:
    if head.startswith(PICKLE_MAGICS):
        return _PICKLE if _SNAPSHOT_KEYS.search(head.decode("latin-1")) else None
    if text.startswith(("{", "[")):
        return _PROFILE if _PROFILE_KEYS.search(text) else _JSON if _SNAPSHOT_KEYS.search(text) else None
    return _PAGE if text.startswith("<") and "local_files" in text else None


def _pattern(file: Path) -> str:
    return re.sub(r"[0-9]+", "0", file.name)


def _rank(file: Path, head: str) -> int | None:
    """A profile says which rank it is of. A snapshot has it only in its name."""
    match = re.search(r'"distributedInfo":\s*\{[^{}]*?"rank":\s*([0-9]{1,9})', head)
    match = match or re.search(r"(?<![a-z])rank[-_=. ]?([0-9]{1,9})", file.name, re.IGNORECASE)
    return int(match[1]) if match else None
