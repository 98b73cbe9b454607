"""Call stacks, each stored once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.packages import package_in_path

T = TypeVar("T")


class Frame(NamedTuple):
    file: str  # the source file; for native code without debug information, the binary
    line: int  # 0 when unknown
    function: str
    module: str = ""  # the binary that holds a native frame; empty for Python

    @property
    def home(self) -> str:
        """The file that was loaded: the binary, or the Python source."""
        return self.module or self.file

    @property
    def package(self) -> str:
        """The installed package that holds the frame's code; empty if there is none."""
        return package_in_path(self.home)


class _InstalledFrame(Frame):
    """One whose path does not show its package. That is no fifth field, since programs unpack a frame's four."""

    package = ""


def in_package(frame: Frame, package: str) -> Frame:
    """The frame, knowing that its code was installed as part of `package`, if that is not empty."""
    if not package or frame.package:
        return frame
    installed = _InstalledFrame(*frame)
    installed.package = package
    return installed


def packages_of(frames: Iterable[Frame]) -> dict[str, str]:
    """What a file must hold besides the frames' fields, by their `home`."""
    return {frame.home: frame.package for frame in frames if isinstance(frame, _InstalledFrame)}


Stack = tuple[Frame, ...]
"""Innermost frame first."""


@dataclass
class Stacks:
    """Stack `k` is `frames[i] for i in members[offsets[k]:offsets[k + 1]]`."""

    frames: list[Frame]
    members: NDArray[np.int32]
    offsets: NDArray[np.int64]
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, stacks: Iterable[Iterable[Frame]] = ()) -> Self:
        index: dict[Frame, int] = {}
        members: list[int] = []
        offsets = [0]
        for stack in stacks:
            members.extend(index.setdefault(frame, len(index)) for frame in stack)
            offsets.append(len(members))
        return cls(list(index), np.array(members, np.int32), np.array(offsets, np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, stack: int | np.integer) -> Stack:
        """NONE gives the empty stack."""
        if stack < 0:
            return ()
        return tuple(self.frames[i] for i in self.members[self.offsets[stack] : self.offsets[stack + 1]].tolist())

    def derived(self, work: Callable[["Stacks"], T]) -> T:
        """`work(self)`, worked out once, as all the windows of a long trace have the same stacks."""
        if work not in self._derived:
            self._derived[work] = work(self)
        return cast(T, self._derived[work])

    def innermost(self, wanted: NDArray[np.bool_]) -> NDArray[np.int32]:
        """For each stack, its first frame among those `wanted`, or -1.

        One more entry, -1, follows, so that the result can be indexed by a `stack` column that holds NONE.
        """
        hits = append(np.flatnonzero(wanted[self.members]), len(self.members))
        first = hits[np.searchsorted(hits, self.offsets[:-1])]
        found = np.where(first < self.offsets[1:], append(self.members, -1)[first], -1)
        return append(found, -1).astype(np.int32)
