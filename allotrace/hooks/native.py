"""The native recorder's functions; see native/recorder/control.cpp."""

import ctypes
import os
import sys
from ctypes import c_char_p, c_int, c_int64, c_uint64, c_void_p, py_object
from functools import cache

from allotrace.native import library_path

NO_STREAM = -1
OUT_OF_MEMORY, OTHER_FAILURE = 2, 999

_SIGNATURES: dict[str, list[type]] = {
    "start": [c_char_p, c_int, c_int, c_char_p, c_char_p],
    "note": [c_char_p, c_char_p, c_int],
    "notice": [c_char_p],
    "add_record": [c_char_p, c_char_p, c_int, c_void_p],
    "ask_for_kernels": [c_char_p],
    "try_kernels": [c_char_p, c_char_p, c_int],
    "mark": [c_char_p, c_int64, c_int],
    "restore_journal": [c_int, c_char_p],
    "pool": [c_char_p, c_char_p, c_uint64],
    "pool_alloc": [c_int, c_uint64, c_uint64, c_int64, c_int],
    "pool_free": [c_int, c_uint64, c_uint64, c_int64, c_int],
    "watch_torch": [c_void_p, c_void_p, c_void_p],
    "watch_torch_pinned": [c_void_p],
    "watch_cupy": [c_void_p, c_void_p, c_void_p, py_object, py_object],
    "add_cupy_shortcuts": [c_void_p, py_object, py_object, py_object, c_void_p],
}
_PATH_MAX = 4096


def _declare(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, arguments in _SIGNATURES.items():
        getattr(library, f"allotrace_{name}").argtypes = arguments
    return library


@cache
def recorder() -> ctypes.CDLL:
    """Calls keep the GIL, so that an adaptor's hook is no place for a thread switch that the program lacked."""
    return _declare(ctypes.PyDLL(library_path("recorder")))


@cache
def blocking_recorder() -> ctypes.CDLL:
    """For calls that wait for another library's lock, whose holder may want the GIL."""
    return _declare(ctypes.CDLL(library_path("recorder")))


def encode(text: str) -> bytes:
    return text.encode(errors="replace")


def note(key: str, value: str, lasting: bool = True) -> None:
    recorder().allotrace_note(encode(key), encode(value), lasting)


def notice(message: str) -> None:
    """Say this once on stderr, and keep it in the trace."""
    recorder().allotrace_notice(encode(message))


def add_record(table: str, texts: list[str], numbers: bytes = b"") -> None:
    """Give the latest event a record in a side table. `numbers` are the fields that follow its texts, packed."""
    record = bytes(4 * (1 + len(texts))) + numbers
    recorder().allotrace_add_record(
        encode(table), record, len(record), (c_char_p * (len(texts) + 1))(*map(encode, texts))
    )


def start(target: str, *, is_main: bool, late: bool, with_cupti: bool) -> bool:
    """False if a recording is under way."""
    paths = os.fsencode(cupti_paths()) if with_cupti else None
    return bool(blocking_recorder().allotrace_start(os.fsencode(target), is_main, late, paths, os.fsencode(python())))


def python() -> str:
    """The interpreter that runs the journal's compactor. Empty in a program that has Python built into it."""
    is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
    return sys.executable if is_python else ""


def stop(*, at_exit: bool) -> str:
    """The journal's path; empty if the program made no CUDA call, or the journal is lost."""
    path = ctypes.create_string_buffer(_PATH_MAX)
    blocking_recorder().allotrace_stop(at_exit, path, _PATH_MAX)
    return os.fsdecode(path.value)


def restore_journal(descriptor: int, path: os.PathLike[str]) -> int:
    """Put an open journal back at its path. Returns an errno, or 0."""
    return int(blocking_recorder().allotrace_restore_journal(descriptor, os.fsencode(path)))


def journal_path() -> str:
    """A path by which this process can read its live journal; empty if there is none yet."""
    path = ctypes.create_string_buffer(_PATH_MAX)
    recorder().allotrace_journal_path(path, _PATH_MAX)
    return os.fsdecode(path.value)


def toolkit_roots() -> list[str]:
    """Where a CUDA toolkit may be installed, best first."""
    return [root for root in (sys.prefix, os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), "/usr/local/cuda") if root]


def cupti_paths() -> str:
    """Where CUPTI is installed, best first. The wheel comes before a toolkit because PyTorch will want that one."""
    folders = [os.path.join(entry, "nvidia", wheel, "lib") for entry in sys.path for wheel in ("cu13", "cuda_cupti")]
    for root in toolkit_roots():
        folders += [os.path.join(root, part) for part in ("lib", "lib64", "extras/CUPTI/lib64")]
    paths = [os.path.abspath(os.path.join(folder, f"libcupti.so.{n}")) for folder in folders for n in (13, 12)]
    paths = os.environ.get("ALLOTRACE_CUPTI", "").split(":") + paths
    return ":".join(dict.fromkeys(filter(os.path.exists, paths)))
