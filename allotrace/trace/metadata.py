"""What a trace says about its run as a whole. It is stored as JSON in the file's schema."""

import json
from dataclasses import asdict, dataclass, field
from typing import Final

from allotrace.compat import Self

TORCH_SETTINGS: Final = "torch_allocator"
"""The key in `Meta.settings` of the options that PyTorch's allocator had in force, however they were set."""


@dataclass(frozen=True)
class Pool:
    """An allocator that an adaptor watched."""

    library: str  # cuda, rmm, torch or cupy
    kind: str  # RMM: cuda, managed, async, pool, arena, binning, fixed, ...; PyTorch and CuPy: device or pinned

    def __str__(self) -> str:
        return "CUDA" if self.library == "cuda" else f"{self.library} {self.kind}"


CUDA = Pool("cuda", "cuda")


@dataclass
class Device:
    index: int = 0
    name: str = ""
    uuid: str = ""
    total_bytes: int = 0
    compute_capability: str = ""
    concurrent_managed_access: bool = True
    pageable_memory_access: bool = False


@dataclass
class Meta:
    source: str = "recording"  # recording, replay, rmm-log, torch-snapshot or torch-profile
    command: list[str] = field(default_factory=list)
    run: str = ""  # shared by all processes of one run
    launch: str = ""  # shared by those that one command started; a job on several hosts has several
    worker: str = ""  # the name of the Dask worker that this process was
    host: str = ""
    pid: int = 0
    started: int = 0  # ns since the Unix epoch; 0 when unknown
    ended: int = 0  # likewise; a killed process does not say
    complete: bool = True  # false when the run was killed, or events were lost
    ordered: bool = True  # CUDA's own calls are here, so order can be proved
    from_start: bool = True  # false when blocks, streams and events may be older than the trace
    deep: bool = False
    notices: list[str] = field(default_factory=list)  # what was lost or could not be watched, a sentence each
    devices: list[Device] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=lambda: [CUDA])
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # allocator and rank settings
    source_checksums: dict[str, int] = field(default_factory=dict)  # by "file:line"; see source_files.py
    is_cut: bool = False  # a size cap dropped the oldest events, and kept the state that they left
    is_snapshot: bool = False  # it was taken of a process that went on, and may have written a trace since
    is_altered: bool = False  # another program removed events, columns or metadata, so no finding can be trusted
    first_event: int = 0  # in a part of a trace: the rows before this one hold only the state at its start
    ends_early: bool = False  # this is a part of a trace, which went on after it
    kernels: bool = False  # it was recorded in kernels mode, so some launches have their footprints
    packages: dict[str, str] = field(default_factory=dict)  # by file, for code installed outside any site-packages

    def device(self, index: int) -> Device:
        """The device with that index; one with default attributes if the trace does not describe it."""
        return next((device for device in self.devices if device.index == index), Device(index))

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Raises ValueError when a value has the wrong type. Keys from later releases are ignored."""
        import msgspec  # here, because a traced program imports this module

        # Python's JSON can spell a lone surrogate, which cannot be printed and which msgspec refuses. It becomes "?".
        valid = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        try:
            return msgspec.convert(json.loads(valid, parse_int=_parse_int64), cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"its metadata is not valid: {error}") from None


def _parse_int64(digits: str) -> int | float:
    """A number too large for NumPy becomes a float, which no integer field accepts."""
    return number if abs(number := int(digits)) < 1 << 63 else float(digits)
