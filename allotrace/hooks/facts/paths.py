"""Spells the way from one object to another, as `self.cache['k'][3]`. It holds names, and never a value."""

import re
from collections import deque
from collections.abc import Iterator
from types import CellType, FrameType, FunctionType, MemberDescriptorType, TracebackType
from typing import Any

from allotrace.hooks.facts.inspection import attributes, class_name, entries, frame_of, is_a, of_type, variables

MAX_LENGTH = 200

_NAME = re.compile(r"[A-Za-z_][\w.]{0,39}", re.ASCII)
_ATTRIBUTE = re.compile(r"\.__dict__\['(\w+)'\]")
_FRAMES = re.compile(r"(?:\.tb_next)*\.tb_frame(?:\.f_back)*")


def function_of(frame: FrameType) -> str:
    name: str = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)  # Python 3.10 lacks the first
    return f"{name.rpartition('<locals>.')[2]}(): "


def tidy(path: str) -> str:
    path = _FRAMES.sub("", _ATTRIBUTE.sub(r".\1", path))
    half = MAX_LENGTH // 2
    return path if len(path) <= MAX_LENGTH else f"{path[:half]}…{path[-half:]}"


class Steps:
    """Each object's members are named once, however many paths lead through it."""

    def __init__(self) -> None:
        self._named: dict[int, dict[int, str]] = {}

    def between(self, owner: object, member: object) -> str:
        if id(owner) not in self._named:
            self._named[id(owner)] = {id(value): step for step, value in reversed(list(_members(owner)))}
        if type(owner) is CellType:
            return ""
        return self._named[id(owner)].get(id(member), f".<{class_name(member)}>")


def _key(key: object) -> str:
    """A key may be data, such as a prompt or an id, so only what looks like a name is kept."""
    return f"['{key}']" if type(key) is str and _NAME.fullmatch(key) else f"[<{class_name(key)}>]"


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    if frame := frame_of(owner):
        yield from ((f" → {function_of(frame)}{name}", value) for name, value in variables(frame))
        yield ".f_back", frame.f_back
        return
    if type(owner) is FunctionType:
        yield ".__closure__", owner.__closure__
        yield ".__defaults__", owner.__defaults__
    own = attributes(owner)
    yield ".__dict__", own
    yield from ((f".{key}", value) for key, value in entries(own) if type(key) is str and _NAME.fullmatch(key))
    for kind in of_type(type(owner), "__mro__"):
        for name, member in entries(attributes(kind)):
            if type(member) is MemberDescriptorType:
                try:
                    yield f".{name}", member.__get__(owner)
                except AttributeError:
                    continue  # an empty slot
    if is_a(owner, BaseException):
        for name in ("__traceback__", "__context__", "__cause__", "args"):
            yield f".{name}", vars(BaseException)[name].__get__(owner)
    if type(owner) is TracebackType:
        yield ".tb_next", owner.tb_next
    for key, value in entries(owner):
        yield _key(key), value
        yield ".<key>", key
    sequences: tuple[Any, ...] = (list, tuple, deque)
    for sequence in sequences:
        if is_a(owner, sequence):
            yield from ((f"[{index}]", value) for index, value in enumerate(list(sequence.__iter__(owner))))
