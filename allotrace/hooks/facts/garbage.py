"""Finds the objects that only reference cycles keep alive, as the cycle collector does, but frees nothing."""

import gc
import sys
import time
from collections import Counter, defaultdict
from typing import Any

_BATCH = 4096


def find_garbage(objects: list[Any], deadline: float) -> list[Any]:
    """Those that nothing outside `objects` leads to; none if time runs out. The caller has no other list."""
    counts = list(map(sys.getrefcount, objects))
    probe: list[object] = [[]]
    ours = next(map(sys.getrefcount, probe))  # what a list and the counting itself add
    inside: Counter[int] = Counter()
    for start in range(0, len(objects), _BATCH):
        inside.update(map(id, gc.get_referents(*objects[start : start + _BATCH])))
        if time.monotonic() > deadline:
            return []
    left = dict(zip(map(id, objects), objects, strict=True))
    reached = [left.pop(key) for key, count in zip(list(left), counts, strict=True) if count - ours > inside[key]]
    while reached and left:
        batch, reached[-_BATCH:] = reached[-_BATCH:], []
        reached += [left.pop(key) for key in left.keys() & set(map(id, gc.get_referents(*batch)))]
        if time.monotonic() > deadline:
            return []
    return list(left.values())


def cycles_above(targets: list[Any], garbage: list[Any]) -> list[list[Any]]:
    """The cycles that hold these members of the garbage."""
    referrers = defaultdict(list)
    for owner in garbage:
        for key in map(id, gc.get_referents(owner)):
            referrers[key].append(owner)
    cycles, done = [], set[int]()
    for value in targets:
        way: dict[int, Any] = {}
        # Every piece of garbage has a referrer among the rest, so going up must come round.
        while id(value) not in way and id(value) not in done and referrers[id(value)]:
            way[id(value)] = value
            value = referrers[id(value)][0]
        if id(value) in way:
            cycles.append(list(way.values())[list(way).index(id(value)) :])
        done.update(way)
    return cycles
