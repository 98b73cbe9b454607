"""A run: the traces that one command or job left, one for each process that used CUDA."""

import errno
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from typing import Final

from allotrace.errors import TraceError, exhausted_resource
from allotrace.trace.arrow.reader import read_meta
from allotrace.trace.importers.rank_files import rank_files
from allotrace.trace.journal.recovery import journal_meta, journals_in, recover_for
from allotrace.trace.metadata import Meta
from allotrace.trace.record_count import estimate_records
from allotrace.trace.trace import TakePart

EXCERPT_SETTING: Final = "shrink.finding"
"""In the settings of a trace that `shrink` cut from a longer one."""

_RANKS: Final = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_LOG_HEADERS: Final = (b"Thread,Time,Action,Pointer,Size,Stream", b"Time,Action,Pointer,Size,Stream")
_NUMBERED: Final = re.compile(r"(worker|rank|pid) ([0-9]{1,9})")


@dataclass(frozen=True)
class Process:
    path: Path
    name: str  # `worker 3`, `rank 0` or `pid 4121`; no other process of the run has it
    started: int = 0  # ns since the Unix epoch; 0 when unknown


@dataclass
class Run:
    processes: list[Process]
    problems: list[str] = field(default_factory=list)  # why files that look like the run's cannot be read
    files: list[Path] = field(default_factory=list)  # all its traces and journals, unreadable ones and copies included
    part: TakePart | None = None  # what to take of each trace; None for all of it

    @property
    def is_single(self) -> bool:
        return len(self.processes) == 1 and not self.problems


def find_run(path: Path) -> Run:
    """The latest run in a folder, or the one process that a file holds. Killed processes are recovered first."""
    latest = recover_for(path)
    if not os.path.isdir(latest):
        return Run([Process(latest, latest.name)], files=list(dict.fromkeys([path, latest])))
    if not os.access(path, os.R_OK | os.X_OK):
        raise TraceError(f"cannot read {path}: {os.strerror(errno.EACCES)}")
    metas, broken = _read_folder(path)
    if not metas:
        others = _files(path)
        if named := {file: file.name for file in others if _is_rmm_log(file)} or rank_files(others):
            return Run(sorted(map(Process, named, named.values()), key=_natural_order), files=list(named))
        problem = next(iter(broken.values()), "Record one with `ALLOTRACE=1 python app.py`.")
        raise TraceError(f"{path} holds no trace. {problem}")
    # Of copies of one trace the fullest comes first, since another program may have filtered the others.
    counts = Counter(map(_identity, metas.values()))
    order = sorted(metas, key=lambda file: -estimate_records(file) if counts[_identity(metas[file])] > 1 else 0)
    metas = {file: metas[file] for file in order}
    latest = max(metas, key=lambda file: (_is_recording(metas[file]), metas[file].started))
    processes = _name_processes(_run_of(latest, metas))
    stems = {_stem(process.path) for process in processes}
    ours = [file for file in broken if _stem(file) in stems and ".earlier-" not in file.name]
    identities = {_identity(metas[process.path]) for process in processes}
    copies = [file for file, meta in metas.items() if _is_recording(meta) and _identity(meta) in identities]
    files = dict.fromkeys([*(process.path for process in processes), *copies, *ours])
    return Run(processes, [broken[file] for file in ours], list(files))


def processes_beside(path: Path) -> list[Process]:
    """The processes of this trace's run that are in its folder, itself included. Empty if it is no recording."""
    if path.suffix not in (".arrow", ".journal"):
        return []
    metas = _read_folder(path.parent, _stem(path))[0]
    return _name_processes(_run_of(path, metas)) if path in metas else []


def rank_of(meta: Meta) -> str | None:
    return next((meta.settings[key] for key in _RANKS if key in meta.settings), None)


def list_names(names: Iterable[str], most: int = 6) -> str:
    """`workers 0-6, 9`, from names in the run's order."""
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    others = []
    for name in names:
        if (match := _NUMBERED.fullmatch(name)) and name == f"{match[1]} {int(match[2])}":
            numbers[match[1]].append(int(match[2]))
        else:
            others.append((name, 1))
    parts = []
    for noun, values in numbers.items():
        spans = [[value for _, value in span] for _, span in groupby(enumerate(values), lambda at: at[1] - at[0])]
        for span in spans:
            lead = f"{noun}{'s' * (len(values) > 1)} " if span is spans[0] else ""
            parts.append((f"{lead}{span[0]}" + (f"-{span[-1]}" if len(span) > 1 else ""), len(span)))
    parts += others
    rest = sum(count for _, count in parts[most:])
    return ", ".join(text for text, _ in parts[:most]) + (f" and {rest:,} more" if rest else "")


def _is_recording(meta: Meta) -> bool:
    """A whole process's trace. A replay or an excerpt of it carries the same run and pid, and must not stand for it."""
    is_excerpt = EXCERPT_SETTING in meta.settings or meta.first_event or meta.ends_early or meta.is_snapshot
    return meta.source == "recording" and not is_excerpt


def _identity(meta: Meta) -> tuple[str, int, int]:
    return meta.host, meta.pid, meta.started


def _files(folder: Path) -> list[Path]:
    try:
        return sorted(file for name in os.listdir(folder) if os.path.isfile(file := folder / name))
    except OSError as error:
        raise TraceError(f"cannot read {folder}: {error.strerror}") from error


def _is_rmm_log(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(64).startswith(_LOG_HEADERS)
    return False


def _stem(file: Path) -> str:
    return file.name.partition(".")[0]


def _read_folder(folder: Path, journal_stem: str | None = None) -> tuple[dict[Path, Meta], dict[Path, str]]:
    """The metadata of each trace, and the reason for each that cannot be read.

    Journals are included: one remains while its process runs, or when the folder cannot be written.
    """
    metas, broken = {}, {}
    traces = [folder / name for name in sorted(os.listdir(folder))] if os.access(folder, os.R_OK) else []
    journals = [file.path for file in journals_in(folder) if journal_stem in (None, _stem(file.path))]
    for file in [*(file for file in traces if file.suffix == ".arrow"), *journals]:
        try:
            if os.path.isfile(file):
                metas[file] = read_meta(file) if file.suffix == ".arrow" else journal_meta(file)
        except TraceError as error:
            if exhausted_resource(error):
                raise
            broken[file] = str(error)
        except OSError as error:
            broken[file] = f"cannot read {file}: {error.strerror}"
    return metas, broken


def _run_of(anchor: Path, metas: Mapping[Path, Meta]) -> dict[Path, Meta]:
    """One trace for each process of the run that `anchor` belongs to."""
    own = metas[anchor]
    if not own.run or not _is_recording(own):
        return {anchor: own}
    # A copy of a trace is not another process.
    unique = {_identity(own): anchor}
    for file, meta in metas.items():
        if meta.run == own.run and _is_recording(meta):
            unique.setdefault(_identity(meta), file)
    launches = _launches_of_job(own.launch, [metas[file] for file in unique.values()])
    return {file: metas[file] for file in unique.values() if metas[file].launch in launches}


def _launches_of_job(launch: str, metas: list[Meta]) -> list[str]:
    """The launches that belong to the same job as `launch`.

    Some launchers give every job the same id. A rank that appears a second time shows that a new job began.
    """
    began: dict[str, int] = {}
    ranks: defaultdict[str, set[str | None]] = defaultdict(set)
    for meta in sorted(metas, key=lambda meta: meta.started):
        began.setdefault(meta.launch, meta.started)
        ranks[meta.launch] |= {rank_of(meta)} - {None}
    left = list(reversed(began))
    while True:
        seen: set[str | None] = set()
        for count, each in enumerate(left):
            if seen & ranks[each]:
                # A rank that left no trace this time must not be filled in from the last: cut at the longest pause.
                pauses = [began[later] - began[earlier] for later, earlier in pairwise(left[: count + 1])]
                size = pauses.index(max(pauses)) + 1
                break
            seen |= ranks[each]
        else:
            return left
        if launch in left[:size]:
            return left[:size]
        left = left[size:]


def _name_processes(metas: Mapping[Path, Meta]) -> list[Process]:
    several_hosts = len({meta.host for meta in metas.values()}) > 1

    def candidates(file: Path, meta: Meta) -> list[str]:
        pid, rank = f"pid {meta.pid}" + (f" on {meta.host}" if several_hosts else ""), rank_of(meta)
        label = f"worker {meta.worker}" if meta.worker else None if rank is None else f"rank {rank}"
        return [label, f"{label} ({pid})", f"{label} ({file.name})"] if label else [pid, f"{pid} ({file.name})"]

    choices = {file: candidates(file, meta) for file, meta in metas.items()}
    taken = Counter(name for names in choices.values() for name in names)
    chosen = {file: next((name for name in names if taken[name] == 1), file.name) for file, names in choices.items()}
    return sorted((Process(file, name, metas[file].started) for file, name in chosen.items()), key=_natural_order)


def _natural_order(process: Process) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", process.name)]
