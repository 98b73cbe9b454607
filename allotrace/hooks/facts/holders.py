"""Walks Python's objects for the tensors and arrays that are alive, and records the way to each."""

import functools
import gc
import itertools
import operator
import re
import struct
import sys
import time
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from allotrace.hooks import native
from allotrace.hooks.facts.arrays import Array, Arrays
from allotrace.hooks.facts.garbage import cycles_above, find_garbage
from allotrace.hooks.facts.inspection import (
    attributes,
    class_name,
    entries,
    is_a,
    is_library,
    of_type,
    thread_stacks,
    variables,
)
from allotrace.hooks.facts.paths import function_of
from allotrace.hooks.facts.search import Search
from allotrace.hooks.facts.torch_layout import Torch

MOST_HOLDERS = 4096
WORTH_A_LONG_SEARCH = 1 << 20
"""Libraries' objects are searched only while this many bytes have no holder."""
CYCLE_OBJECTS = 2000
"""How far to look for the way back to an object."""

_WALK, _HOLDER = struct.Struct("<i?"), struct.Struct("<Qiqq")
_NO_GRAPH = (0, -1)
_numbers = itertools.count(1)

Roots = Iterator[tuple[str, Any]]


class Walk:
    """The program's own variables come first, so that a block is named by them and not by a library's."""

    def __init__(self, torch: Torch | None, arrays: Arrays, seconds: float) -> None:
        self._torch, self._arrays = torch, arrays
        self._deadline = time.monotonic() + seconds
        self._modules = [(name, module) for name, module in entries(sys.modules) if is_a(module, ModuleType)]
        self._closed = {id(part) for _, module in self._modules for part in (module, attributes(module))}
        self._search = Search(torch, self._deadline, self._closed, self._visit)
        self._found: dict[int, tuple[Any, Array]] = {}  # by address
        self._with_graphs: list[tuple[Any, Array]] = []
        self._cycles: dict[int, str] = {}  # by the id of the object at which each is entered
        self._missing: dict[int, int] = {}  # sizes, by address

    def of_everything(self, reason: str, arrays: list[Any]) -> None:
        """`arrays` include all that exist. The list is emptied, since garbage is told by counting references."""
        self._expect(arrays)
        frames = [*itertools.chain.from_iterable(thread_stacks()), *_frames_of_errors()]
        self._search.start_at(self._users_roots(frames))
        self._search.run()
        self._search.start_at(self._class_members(only_users=True))
        self._search.run()
        self._search.start_at(_locals(frames))
        self._search.run(until=lambda: not self._missing)
        for array in self._unfound(arrays) if self._torch else ():
            if self._torch and is_a(array, self._torch.tensor) and self._torch.node(array) is not None:
                self._enter_cycle(array)
        array = None
        arrays.clear()
        # Most garbage is young, and that is quickly told.
        if self._is_much_missing():
            self._enter_garbage(self._search.not_reached(young_objects(1)))
        self._search.start_at(self._globals(only_users=False) if self._is_much_missing() else ())
        while self._is_much_missing() and self._search.has_more:
            self._search.run(until=lambda: not self._is_much_missing())
            self._search.start_at(self._class_members(only_users=False))
        if self._is_much_missing() and not self._search.is_late:
            self._enter_garbage(self._search.not_reached(gc.get_objects()))
        self._record(reason)

    def of_garbage(self, objects: list[Any]) -> bool:
        """Of the objects that a collection is about to examine. Returns whether a cycle holds device memory."""
        self._enter_garbage(objects)
        if self._found:
            self._record("collection")
        return bool(self._found)

    def _expect(self, values: list[Any]) -> None:
        for array in map(self._arrays.read, values):
            if array and array.address and array.address not in self._found:
                self._missing[array.address] = array.size

    def _unfound(self, values: list[Any]) -> Iterator[Any]:
        for value in values:
            if (array := self._arrays.read(value)) and array.address in self._missing and not self._search.is_late:
                yield value

    def _is_much_missing(self) -> bool:
        return sum(self._missing.values()) >= WORTH_A_LONG_SEARCH

    def _visit(self, value: object) -> None:
        if (array := self._arrays.read(value)) and array.address:
            self._found.setdefault(array.address, (value, array))
            self._missing.pop(array.address, None)
            if id(value) in self._search.graphs:
                self._with_graphs.append((value, array))

    def _enter_cycle(self, value: Any) -> None:
        name = f"the frame of {function_of(value)[:-2]}" if type(value) is FrameType else class_name(value)
        if way := Search(self._torch, self._deadline, self._closed).way_back(value, name, CYCLE_OBJECTS):
            self._cycles[id(value)] = way
            self._search.drop_queue()
            self._search.start_at([(name, value)])
            self._search.run()

    def _enter_garbage(self, objects: list[Any]) -> None:
        garbage = find_garbage(objects, self._deadline)
        # Garbage refers to much that is alive, and does not hold that.
        self._search.confine_to(set(map(id, garbage)))
        self._expect(arrays := self._arrays.among(garbage))
        for cycle in cycles_above(list(self._unfound(arrays)), garbage):
            self._enter_cycle(min(cycle, key=lambda value: of_type(type(value), "__module__") == "builtins"))
        self._search.confine_to(None)

    def _users_roots(self, frames: list[FrameType]) -> Roots:
        own = [frame for frame in frames if not is_library(frame.f_code.co_filename)]
        for frame in own:
            if id(frame.f_globals) not in self._closed:  # a script that runpy or a notebook runs
                self._closed.add(id(frame.f_globals))
                yield from _named("", frame.f_globals)
        yield from self._globals(only_users=True)
        yield from _locals(own)

    def _globals(self, only_users: bool) -> Roots:
        for name, module in self._modules:
            if not only_users or _is_users(name, module):
                yield from _named("" if name == "__main__" else f"{name}.", attributes(module))

    def _class_members(self, only_users: bool) -> Roots:
        modules = dict(self._modules)
        for kind in list(self._search.classes.values()):
            home = dict.get(attributes(kind), "__module__")
            if not only_users or (type(home) is str and _is_users(home, modules.get(home))):
                yield from _named(f"{of_type(kind, '__name__')}.", attributes(kind))

    def _record(self, reason: str) -> None:
        search, number = self._search, next(_numbers)
        native.add_record("walks", [reason], _WALK.pack(number, not search.is_late))
        largest = sorted(self._found.values(), key=lambda pair: -pair[1].size)
        # What is left is sampled, so that a list of many small tensors is named too.
        rest = largest[MOST_HOLDERS // 2 :]
        chosen = largest[: MOST_HOLDERS // 2] + rest[:: 1 + 2 * len(rest) // MOST_HOLDERS]
        for value, array in {id(pair[0]): pair for pair in (*chosen, *self._with_graphs[:MOST_HOLDERS])}.values():
            texts = [search.path(value), self._cycles.get(id(search.root_of(value)), ""), array.shape]
            graph = search.graphs.get(id(value), _NO_GRAPH)
            native.add_record("holders", texts, _HOLDER.pack(array.address, number, *graph))

    def close(self) -> None:
        """The search refers back to us, and that cycle must not keep the program's objects alive."""
        vars(self._search).clear()
        vars(self).clear()


def _is_users(name: str, module: object) -> bool:
    file = attributes(module).get("__file__")
    return name == "__main__" or (type(file) is str and not is_library(file))


def _named(prefix: str, namespace: dict[Any, Any]) -> Roots:
    for name, value in entries(namespace):
        if type(name) is str and not re.fullmatch(r"__\w+__", name):
            yield prefix + name, value


def _locals(frames: list[FrameType]) -> Roots:
    for frame in frames:
        yield from ((function_of(frame) + name, value) for name, value in variables(frame))


def _frames_of_errors() -> Iterator[FrameType]:
    """Those of the exceptions that are being handled, and of the one that ended the program."""
    errors = [*sys._current_exceptions().values(), getattr(sys, "last_value", None)]
    seen: set[int] = set()
    while errors:
        error = errors.pop()
        error = error[1] if type(error) is tuple else error  # before Python 3.12
        if is_a(error, BaseException) and id(error) not in seen:
            seen.add(id(error))
            errors.append(vars(BaseException)["__context__"].__get__(error))
            traceback = vars(BaseException)["__traceback__"].__get__(error)
            while traceback:
                yield traceback.tb_frame
                traceback = traceback.tb_next


def young_objects(generation: int) -> list[Any]:
    """Those that a collection of this generation examines."""
    # The youngest are listed first, or one of our lists would come to hold itself, and with it every object.
    return functools.reduce(operator.add, map(gc.get_objects, range(generation + 1)))
