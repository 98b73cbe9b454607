"""Reads the symbol table of a 64-bit little-endian ELF file."""

# No library does this job. PyTorch's adaptor looks a symbol up by name inside the traced program, which must import
# nothing more; `symbolic` has no such lookup; and pyelftools takes seconds over a table as large as PyTorch's.

import mmap
import struct
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SECTION = np.dtype(
    {
        "names": ["name", "type", "offset", "size", "link"],
        "formats": ["<u4", "<u4", "<u8", "<u8", "<u4"],
        "offsets": [0, 4, 24, 32, 40],
        "itemsize": 64,
    }
)
_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)
_SEGMENT = struct.Struct("<I12xQ32x")  # its type and its address
_SYMTAB, _DYNSYM, _FUNCTION, _LOAD = 2, 11, 2, 1


class Elf:
    """Raises OSError or ValueError for a file that is not one."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self._bytes[:6] != b"\x7fELF\x02\x01" or len(self._bytes) < 64:
            raise ValueError(f"{path} is not a 64-bit ELF file")
        self._segments, offset, self._segment_count, count, names = struct.unpack_from("<QQ8xH2xHH", self._bytes, 32)
        if offset > len(self._bytes) or names >= count:
            raise ValueError(f"{path} has no section table")
        self._sections = np.frombuffer(self._bytes, _SECTION, count, offset)
        self._section_names = int(self._sections["offset"][names])
        self._symbols, self._strings = np.zeros(0, _SYMBOL), 0
        for kind in (_DYNSYM, _SYMTAB):
            for table in self._sections[(self._sections["type"] == kind) & (self._sections["link"] < count)]:
                symbols = int(table["size"]) // _SYMBOL.itemsize
                self._symbols = np.frombuffer(self._bytes, _SYMBOL, symbols, int(table["offset"]))
                self._strings = int(self._sections["offset"][table["link"]])

    def _string(self, offset: int) -> bytes:
        return self._bytes[offset : self._bytes.find(b"\0", offset)]

    @property
    def has_lines(self) -> bool:
        return any(
            self._string(self._section_names + name) == b".debug_line" for name in self._sections["name"].tolist()
        )

    @cached_property
    def load_address(self) -> int:
        """Where the file's first segment is linked to lie: 0, but for a program that is not position-independent."""
        table = self._bytes[self._segments : self._segments + self._segment_count * _SEGMENT.size]
        segments = _SEGMENT.iter_unpack(table[: len(table) - len(table) % _SEGMENT.size])
        return next((int(address) for kind, address in segments if kind == _LOAD), 0)

    def address_of(self, prefix: bytes) -> int | None:
        """The offset from the module's base of the symbol that begins with `prefix`, but not its `.cold` part."""
        for name, value in zip(self._symbols["name"].tolist(), self._symbols["value"].tolist(), strict=True):
            if value and (symbol := self._string(self._strings + name)).startswith(prefix) and b"." not in symbol:
                return int(value)
        return None

    @cached_property
    def _functions(self) -> tuple[NDArray[Any], NDArray[np.uint64]]:
        functions = self._symbols[(self._symbols["info"] & 15 == _FUNCTION) & (self._symbols["size"] > 0)]
        functions = functions[np.argsort(functions["value"])]
        return functions, functions["value"].copy()

    def function_at(self, address: int) -> str:
        """The mangled name; empty if no symbol covers the address."""
        functions, starts = self._functions
        index = int(np.searchsorted(starts, np.uint64(address), "right")) - 1
        if index < 0 or address - int(starts[index]) >= int(functions["size"][index]):
            return ""
        return self._string(self._strings + int(functions["name"][index])).decode(errors="replace").partition(".")[0]
