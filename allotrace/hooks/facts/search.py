"""A breadth-first search of Python's objects, which remembers how it came to each."""

import gc
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

from allotrace.hooks.facts.inspection import attributes, entries, frame_of, is_a, variables
from allotrace.hooks.facts.paths import Steps, tidy
from allotrace.hooks.facts.torch_layout import Torch

_PARTS = ("_parameters", "_buffers", "_modules")
_NO_SEQUENCE = (1 << 64) - 1
"""The number of the nodes that accumulate gradients."""


class Search:
    def __init__(
        self, torch: Torch | None, deadline: float, closed: set[int], visit: Callable[[Any], object] = id
    ) -> None:
        """`closed` are the ids of objects that lead everywhere, such as modules, and so are not entered."""
        self._torch, self._deadline, self._closed, self._visit = torch, deadline, closed, visit
        self.came_from: dict[int, tuple[Any, Any, str | None]] = {}
        """By id: the object, its owner, and the step between them where that is already known."""
        self.graphs: dict[int, tuple[int, int]] = {}
        """By a tensor's id: the lowest and highest number of the autograd nodes that it was the first to lead to."""
        self.classes: dict[int, type] = {}
        """Met and not entered."""
        self._queue: deque[Any] = deque()
        self._nodes: dict[int, Any] = {}
        self._steps = Steps()
        self._allowed: set[int] | None = None

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def start_at(self, roots: Iterable[tuple[str, Any]]) -> None:
        for name, value in roots:
            if gc.is_tracked(value):
                self._add(value, None, name)

    @property
    def has_more(self) -> bool:
        return bool(self._queue) and not self.is_late

    def not_reached(self, objects: list[Any]) -> list[Any]:
        return list(compress(objects, map(operator.not_, map(self.came_from.__contains__, map(id, objects)))))

    def run(self, until: Callable[[], bool] = bool) -> None:
        """Also stops when nothing is left, or time is up."""
        while self.has_more and not until():
            for _ in range(min(len(self._queue), 256)):
                self._enter(value := self._queue.popleft())
                self._visit(value)

    def drop_queue(self) -> None:
        self._queue.clear()

    def confine_to(self, ids: set[int] | None) -> None:
        """From now on, only these objects are entered. None stands for all."""
        self._allowed = ids

    def root_of(self, value: object) -> object:
        while (owner := self.came_from[id(value)][1]) is not None:
            value = owner
        return value

    def path(self, value: object) -> str:
        steps = []
        while value is not None:
            _, owner, step = self.came_from[id(value)]
            steps.append(self._steps.between(owner, value) if step is None else step)
            value = owner
        return tidy("".join(reversed(steps)))

    def way_back(self, start: object, name: str, most: int) -> str:
        """A path from the object to itself, if one lies among the first `most` objects that it leads to."""
        self.start_at([(name, start)])
        while self._queue and len(self.came_from) < most and not self.is_late:
            self._enter(value := self._queue.popleft())
            if any(member is start for member in self._members(value)):
                return tidy(self.path(value) + self._steps.between(value, start))
        return ""

    def _add(self, value: Any, owner: Any, step: str | None) -> bool:
        key = id(value)
        if issubclass(type(value), type):
            self.classes[key] = value
        elif key not in self.came_from and key not in self._closed:
            # Looking at an object may have given it a `__dict__`, which is then newer than the list.
            if self._allowed is not None and key not in self._allowed and value is not attributes(owner):
                return False
            self.came_from[key] = value, owner, step
            self._queue.append(value)
            return True
        return False

    def _members(self, value: Any) -> Iterable[Any]:
        """An object that the collector does not track leads to no array."""
        if frame := frame_of(value):
            return filter(gc.is_tracked, (*(local for _, local in variables(frame)), frame.f_back))
        return filter(gc.is_tracked, gc.get_referents(value))

    def _enter(self, value: Any) -> None:
        if (torch := self._torch) and issubclass(type(value), torch.tensor):
            if (gradient := torch.gradient(value)) is not None:
                self._add(gradient, value, ".grad")
            self._enter_graph(torch, value)
        elif torch and issubclass(type(value), torch.module):
            self._enter_module(value)
        for member in self._members(value):
            if id(member) not in self.came_from:
                self._add(member, value, None)

    def _enter_module(self, module: object) -> None:
        """Its parts go to the head of the queue, so that a weight is named by its model and not by its optimizer."""
        own = attributes(module)
        for name, part in (pair for kind in _PARTS for pair in entries(own.get(kind))):
            if type(name) is str and part is not None and self._add(part, module, f".{name}"):
                self._queue.rotate(1)

    def _enter_graph(self, torch: Torch, tensor: object) -> None:
        """Autograd's edges are in C++, where the collector does not see them."""
        first = torch.node(tensor)
        waiting, numbers = [first], list[int]()
        while waiting and (len(numbers) % 256 or not self.is_late):
            if (node := waiting.pop()) is None or id(node) in self._nodes:
                continue
            self._nodes[id(node)] = node
            kind = torch.python_node if is_a(node, torch.python_node) else type(node)
            if kind is torch.python_node:
                self._add(node, tensor, ".grad_fn" if node is first else ".grad_fn…")
            try:
                number, edges = kind._sequence_nr(node), kind.next_functions.__get__(node)
            except RuntimeError:  # the Python half of a node that is gone
                continue
            numbers += [number] if number != _NO_SEQUENCE else []
            waiting += [following for following, _ in edges]
        if numbers:
            self.graphs[id(tensor)] = min(numbers), max(numbers)
