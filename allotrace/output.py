"""The one way to write a file that the user named. No input is written to, and nothing is lost without `--force`."""

import hashlib
import mmap
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO, Final

from allotrace.errors import UserError, system_reason
from allotrace.file_names import naming_in, set_aside
from allotrace.signals import unwinding_on_stop

_BLANK_DIGEST: Final = b"0" * 64


class IfExists(Enum):
    """What happens to a file that has the output's name, unless it is empty or the command's own earlier output."""

    REFUSE = auto()
    SET_ASIDE = auto()
    REPLACE = auto()


class Seal:
    """A text inside an output that says which command wrote it, with a digest of the whole file.

    An edit breaks the seal, so a file with an intact one holds no work of the user's.
    """

    def __init__(self, command: str) -> None:
        self._lead = f"Written by allotrace {command}, sha256 ".encode()
        self.blank = (self._lead + _BLANK_DIGEST).decode()
        """Put this in the content. `Output` fills the digest in."""

    def fill_in(self, file: BinaryIO) -> None:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            places = self._places(content)
            digest = self._digest(content, places)
        for place in places:
            os.pwrite(file.fileno(), digest, place)

    def is_intact(self, path: Path) -> bool:
        with (
            suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            places = self._places(content)
            return {content[at : at + len(_BLANK_DIGEST)] for at in places} == {self._digest(content, places)}
        return False

    def _places(self, content: mmap.mmap) -> list[int]:
        """Where the digest stands. Arrow stores its metadata twice."""
        return [match.start(1) for match in re.finditer(re.escape(self._lead) + b"([0-9a-f]{64})", content)]

    @staticmethod
    def _digest(content: mmap.mmap, places: list[int]) -> bytes:
        digest, start = hashlib.sha256(), 0
        with memoryview(content) as view:
            for place in places:
                digest.update(view[start:place])
                start = place + len(_BLANK_DIGEST)
            digest.update(view[start:])
        return digest.hexdigest().encode()


class Output:
    """A file to write. Making one raises UserError if it must not be written, so make it before the work."""

    def __init__(
        self,
        path: Path,
        inputs: Iterable[Path] = (),
        if_exists: IfExists = IfExists.REFUSE,
        *,
        seal: Seal | None = None,
        is_own: Callable[[Path], bool] | None = None,
    ) -> None:
        """`is_own` recognises an earlier output in a format that cannot hold a `seal`."""
        self.path, self.seal, self._if_exists = path, seal, if_exists
        self._is_own = seal.is_intact if seal else is_own
        self.earlier: Path | None = None
        """Where the file that had the name was moved to."""
        with self._explaining_errors():
            status = _status(path)
            if status and stat.S_ISDIR(status.st_mode):
                raise UserError(f"{path} is a folder. Name the file to write.")
            if status and (same := find_same_file(status, inputs)):
                what = "the input" if same == path else f"the input {same}"
                raise UserError(f"{path} is {what}. Name another output.")
            self._descriptor = _standard_stream(status) if status else None
            self.is_stream = bool(status and (self._descriptor or not stat.S_ISREG(status.st_mode)))
            """A pipe, a device or our own stdout or stderr, which is written as it is."""
            self._target = Path(os.path.realpath(path)) if path.is_symlink() else path
            if not status and not self._target.parent.is_dir():
                raise UserError(f"cannot write {path}: No such file or directory. Choose a folder that exists.")
            if if_exists == IfExists.REFUSE:
                self._refuse_if_taken()

    @property
    def is_stdout(self) -> bool:
        return self._descriptor == 1

    def write(self, content: bytes) -> None:
        with self.open() as file:
            file.write(content)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A regular file appears whole, when the block ends, or not at all. The block may close the file."""
        with self._explaining_errors(), self._open_stream() if self.is_stream else self._open_partial() as file:
            yield file

    @contextmanager
    def _open_stream(self) -> Iterator[BinaryIO]:
        try:
            # Opening /dev/stdout anew would empty a file that the shell is appending to.
            with open(os.dup(self._descriptor) if self._descriptor else self.path, "wb") as file:
                yield file
        except BrokenPipeError:
            if not self.is_stdout:  # there, it is `| head`, which has all that it wants
                raise

    @contextmanager
    def _open_partial(self) -> Iterator[BinaryIO]:
        partial = self._target.with_name(f".allotrace-{os.urandom(4).hex()}.partial")
        with unwinding_on_stop():
            try:
                with partial.open("xb") as file:
                    yield file
                with partial.open("r+b") as file:
                    if self.seal:
                        self.seal.fill_in(file)
                    os.fsync(file.fileno())
                self._install(partial)
            finally:
                with suppress(OSError):
                    partial.unlink()

    def _install(self, partial: Path) -> None:
        with naming_in(self._target.parent):
            if self._if_exists == IfExists.REFUSE:
                self._refuse_if_taken()  # it may have appeared during the work
            if self._if_exists == IfExists.SET_ASIDE and self._is_taken():
                self.earlier = set_aside(self._target, self._target)
            elif status := _status(self._target):
                with suppress(OSError):  # a private file stays private, where the file system has modes
                    partial.chmod(stat.S_IMODE(status.st_mode))
            partial.replace(self._target)

    def _is_taken(self) -> bool:
        status = _status(self.path)
        return bool(status and status.st_size) and not (self._is_own and self._is_own(self.path))

    def _refuse_if_taken(self) -> None:
        if self._is_taken():
            raise UserError(f"{self.path} exists. Name another output with -o, or replace it with --force.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {system_reason(error)}") from error


def find_same_file(status: os.stat_result, paths: Iterable[Path]) -> Path | None:
    """The first of `paths` that is this file, under any name or link."""
    for path in paths:
        with suppress(OSError):
            if os.path.samestat(status, path.stat()):
                return path
    return None


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _standard_stream(status: os.stat_result) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None
