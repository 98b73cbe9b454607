"""What only later events show, such as that a kernel's argument is often stale. A second pass begins with it."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Mask

_Facts = tuple[NDArray[np.int64], NDArray[Any]]
"""The event numbers of blocks' allocations, and a value for each."""


class Hindsight:
    def __init__(self) -> None:
        self._flags: defaultdict[str, dict[int, bool]] = defaultdict(dict)
        self._known: dict[str, _Facts] = {}
        self._learned: defaultdict[str, list[_Facts]] = defaultdict(list)
        self.revised: set[str] = set()
        """The facts of which an earlier window of this pass was given a wrong value."""

    def ever(self, name: str, keys: NDArray[Any], values: Mask) -> Mask:
        """Whether each key has had a true value in any window of any pass."""
        flags, found = self._flags[name], []
        for key, value in zip(keys.tolist(), values.tolist(), strict=True):
            if value and flags.get(key) is False:
                self.revised.add(name)
            flags[key] = flags.get(key, False) or value
            found.append(flags[key])
        return np.array(found, bool)

    def raise_to_known(self, name: str, numbers: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Raises the value of each block, in place, to what an earlier pass learned."""
        if name in self._known and len(numbers):
            known, highest = self._known[name]
            place = np.minimum(np.searchsorted(known, numbers), len(known) - 1)
            found = np.flatnonzero(known[place] == numbers)
            values[found] = np.maximum(values[found], highest[place[found]])

    def learn(self, name: str, numbers: NDArray[np.int64], values: NDArray[Any]) -> None:
        if len(numbers):
            self._learned[name].append((numbers, values))
            self.revised.add(name)

    def begin_pass(self, forget: tuple[str, ...] = ()) -> None:
        """`forget` names the facts about blocks that rest on others that were revised."""
        for name, parts in self._learned.items():
            parts = [*([self._known[name]] if name in self._known else []), *parts]
            numbers, values = (np.concatenate(column)[::-1] for column in zip(*parts, strict=True))
            numbers, latest = np.unique(numbers, return_index=True)  # values only rise
            self._known[name] = numbers, values[latest]
        for name in forget:
            self._known.pop(name, None)
        self._learned.clear()
        self.revised.clear()
