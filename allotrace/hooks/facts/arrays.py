"""The Python objects that own device memory."""

import ctypes
import sys
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

from allotrace.hooks.facts.inspection import attributes
from allotrace.hooks.facts.torch_layout import Torch


class Array(NamedTuple):
    address: int  # 0 when it has no memory on a device
    size: int
    shape: str = ""


def _class(module: str, name: str) -> Any:
    return attributes(sys.modules.get(module)).get(name)


class Arrays:
    """Attributes are read through the library's own class, so that a subclass's properties do not run."""

    def __init__(self, torch: Torch | None) -> None:
        readers: list[tuple[Any, Callable[[Any, Any], Array]]] = [
            (_class("cupy", "ndarray"), _cupy_array),
            (_class("cupy.cuda", "MemoryPointer"), _cupy_pointer),
            (_class("rmm", "DeviceBuffer"), _rmm_buffer),
        ]
        if torch:
            readers.append((torch.tensor, lambda _, tensor: Array(torch.address(tensor), torch.size(tensor))))
        self._readers = {
            id(subclass): (kind, read) for kind, read in readers if isinstance(kind, type) for subclass in family(kind)
        }
        self.classes = set(self._readers)
        """By their ids."""

    def __bool__(self) -> bool:
        return bool(self._readers)

    def read(self, value: object) -> Array | None:
        reader = self._readers.get(id(type(value)))
        return reader[1](reader[0], value) if reader else None

    def among(self, objects: list[Any]) -> list[Any]:
        return instances(objects, self.classes)


def family(kind: type) -> list[type]:
    """The class and all that derive from it."""
    subclasses: list[type] = type.__subclasses__(kind)
    return [kind, *(member for subclass in subclasses for member in family(subclass))]


def instances(objects: list[Any], classes: set[int]) -> list[Any]:
    """Those whose class has one of these ids. There can be millions, so no Python runs for each."""
    return list(compress(objects, map(classes.__contains__, map(id, map(type, objects)))))


def _cupy_array(kind: Any, array: Any) -> Array:
    if (pointer := kind.data.__get__(array)) is None:
        return Array(0, 0)
    shape = ", ".join(map(str, kind.shape.__get__(array)))
    return _cupy_pointer(type(pointer), pointer)._replace(shape=f"{kind.dtype.__get__(array).name}[{shape}]")


def _cupy_pointer(kind: Any, pointer: Any) -> Array:
    memory, base = kind.mem.__get__(pointer), _class("cupy.cuda", "BaseMemory")
    return Array(0, 0) if memory is None else Array(base.ptr.__get__(memory), base.size.__get__(memory))


def _rmm_buffer(kind: Any, buffer: Any) -> Array:
    # One that is still being made, or whose memory C++ has taken, has a null field, which `ptr` would follow.
    fields = set(range(object.__basicsize__, kind.__basicsize__, 8)) - {kind.__weakrefoffset__, kind.__dictoffset__}
    if not all(ctypes.c_void_p.from_address(id(buffer) + offset).value for offset in fields):
        return Array(0, 0)
    return Array(kind.ptr.__get__(buffer), kind.size.__get__(buffer))
