"""Replays the largest run with its blocks grown to other sizes, in search of the largest that fits."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Final

import numpy as np

from allotrace.analysis.model.step_curve import Curve
from allotrace.errors import UserError
from allotrace.replay.layout import SEEDS, Layout, changes
from allotrace.replay.replayer import Replayer
from allotrace.replay.requests import ChangeKind, Outcome
from allotrace.replay.room import Room
from allotrace.replay.scale.growth import Growth
from allotrace.replay.spec import Spec
from allotrace.trace.ids import PoolId
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes

MAX_SIZE: Final = 1 << 30
_REQUEST_BUDGET: Final = 10_000_000
_TRIALS: Final = (24, 400)
_MARGIN: Final = 200
"""A size must also fit with one part in this many less room, as the driver and the libraries may choose otherwise."""


@dataclass(frozen=True)
class Point:
    size: int
    peak_live_bytes: int
    peak_reserved_bytes: int  # if it does not fit, what it would reserve with room to spare
    fits: bool


@dataclass
class Prediction:
    mr: str
    room: Room
    largest: Point | None  # None when nothing fits, or nothing bounds the room
    at: Point | None
    terms: tuple[int, float, float]  # of the peak of live bytes: fixed, for each unit of size, and for its square
    not_fitting: list[int]  # smaller than the largest
    tried_from: int  # every multiple of `step` from here up was tried
    step: int
    matched_share: float
    is_bounded: bool  # something sets a largest size
    notices: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "largest": self.largest and self.largest.size,
            **({"at": vars(self.at)} if self.at else {}),
            "at_largest": self.largest and vars(self.largest),
            "not_fitting": self.not_fitting,
            "tried_from": self.tried_from,
            "step": self.step,
            **dict(zip(("fixed_bytes", "per_sample_bytes", "per_square_bytes"), self.terms, strict=True)),
            "mr": self.mr,
            "room": self.room.to_json(),
            "matched_share": round(self.matched_share, 4),
            "notices": self.notices,
        }


class Scaler:
    def __init__(self, growth: Growth, spec: Spec | None, device_memory: int | None) -> None:
        self._growth, self._analysis = growth, growth.analysis
        replayer = Replayer(growth.analysis, "model")
        if not replayer.plan.devices or replayer.plan.of_unseen_pools.any():
            raise UserError("the program's pool has no adaptor, so the runs do not show its blocks.")
        self._devices = replayer.devices
        self._layouts: dict[int, Layout] = {}
        self._rooms: dict[int, Room] = {}
        for index, device in self._devices.items():
            room = device.room.of_size(device_memory) if device_memory else None
            layout, self._rooms[index] = device.under(spec, room) if spec else device.as_recorded(room)
            # Another size has other slabs, and meets what the card's other users do at other times.
            layout = layout.without([*SEEDS, ChangeKind.ROOM])
            if (card := (room or device.room.on_card).bytes) is not None:
                layout = layout.adding(changes(ChangeKind.ROOM, size=card))
            self._layouts[index] = replace(
                layout, slab_addresses=layout.slab_addresses[:0], block_addresses=layout.block_addresses[:0]
            )
        self.fits = cache(self._fits)

    def _live(self, size: int) -> dict[int, Curve]:
        blocks, accounts, sizes = self._analysis.blocks, self._analysis.accounts, self._growth.sizes_at(size)
        chosen = {index: accounts.is_programs & (accounts.place == index) for index in self._devices}
        return {index: Curve.of(blocks.alloc[own], blocks.free[own], sizes[own]) for index, own in chosen.items()}

    def _outcomes(self, size: int, layouts: dict[int, Layout]) -> list[Outcome] | None:
        """None if a request fails."""
        sizes, outcomes = self._growth.sizes_at(size), []
        for index, device in self._devices.items():
            requests, made = device.requests.copy(), device.allocators.blocks
            requests["size"] = np.where(made == NONE, requests["size"], sizes[made].astype(np.uint64))
            outcomes.append(layouts[index].simulate(requests, False))
            failed = outcomes[-1].failures["request"]
            if NONE in failed or not requests["may_fail"][failed].all():
                return None
        return outcomes

    def _fits(self, size: int) -> bool:
        tighter = {
            index: each.widened(-((self._rooms[index].bytes or 0) // _MARGIN)) for index, each in self._layouts.items()
        }
        return self._outcomes(size, self._layouts) is not None and self._outcomes(size, tighter) is not None

    def point(self, size: int) -> Point:
        unbounded = {index: layout.unbounded() for index, layout in self._layouts.items()}
        outcomes = self._outcomes(size, self._layouts) or self._outcomes(size, unbounded) or []
        live = max(curve.peak for curve in self._live(size).values())
        return Point(size, live, max((each.peak_reserved_bytes for each in outcomes), default=live), self.fits(size))

    def _ceiling(self) -> int:
        """The largest size whose live bytes fit, which no allocator can better."""

        def may_fit(size: int) -> bool:
            return all(curve.peak <= self._allowance(index) for index, curve in self._live(size).items())

        low, high = 0, self._growth.size
        while high < MAX_SIZE and may_fit(high):
            low, high = high, min(2 * high, MAX_SIZE)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if may_fit(middle) else (low, middle)
        return low

    def _allowance(self, index: int) -> int:
        """A pool's limit does not cover direct allocations."""
        room, outside = self._rooms[index], self._analysis.accounts.live(index, PoolId(0)).peak
        return (room.bytes or 0) + (outside if room.is_limit else 0) if room.bytes is not None else 1 << 62

    def predict(self, at: int | None) -> Prediction:
        growth, fullest = self._growth, self._analysis.accounts.fullest
        fullest = fullest if fullest in self._devices else next(iter(self._devices))
        room, specs = self._rooms[fullest], self._layouts[fullest].specs
        is_bounded = room.bytes is not None and any(spec.base != "managed" for spec in specs)
        largest, misses, lowest, step = self._search() if is_bounded else (0, [], 0, 1)
        size = largest or at or growth.size
        held = self._analysis.accounts.live_at(self._live(size)[fullest].peak_row, fullest)
        fixed, linear, square = growth.terms[held].sum(axis=0).tolist()
        prediction = Prediction(
            " + ".join(map(str, specs)),
            room,
            self.point(largest) if largest else None,
            self.point(at) if at else None,
            (round(fixed), round(linear, 3), round(square, 3)),
            misses,
            lowest,
            step,
            growth.matched_share,
            is_bounded,
        )
        if guessed := int(growth.sizes_at(size)[held[growth.is_guessed[held]]].sum()):
            prediction.notices.append(
                f"{format_bytes(guessed)} of the peak at {size:,} is in blocks whose growth the runs do not show, "
                "such as a kernel's workspace. They are taken to grow in proportion."
            )
        accounts = self._analysis.accounts
        if len(accounts.pools(fullest)) > 1 and (
            direct := int(growth.sizes_at(size)[held[accounts.pool[held] == 0]].sum())
        ):
            prediction.notices.append(
                f"{format_bytes(direct)} of the live bytes come straight from CUDA, and no pool reserves them."
            )
        if any(device.starts_mid_run for device in self._devices.values()):
            prediction.notices.append(
                "The runs begin midway, so their oldest blocks are packed afresh. Leave a margin."
            )
        if any(spec.base == "async" for spec in specs):
            prediction.notices.append("CUDA's own pool cannot be modelled exactly. Leave a margin.")
        return prediction

    def _search(self) -> tuple[int, list[int], int, int]:
        """The largest size that fits or 0, the smaller ones that do not, the least that was tried, and the step."""
        ceiling = self._ceiling()
        trials = int(
            np.clip(_REQUEST_BUDGET // (2 * sum(len(each.requests) for each in self._devices.values())), *_TRIALS)
        )
        # Fragmentation seldom costs more than a third. Below that, the sizes are halved until one fits.
        step = max(-(-ceiling // (3 * trials)), 1)
        sizes = list(range(ceiling // step * step, 0, -step))[:trials]
        largest = next((size for size in sizes if self.fits(size)), 0)
        failing = largest + step if largest else sizes[-1] if sizes else 1
        while not largest and failing > 1:
            largest, failing = (failing // 2, failing) if self.fits(failing // 2) else (0, failing // 2)
        while largest and failing - largest > 1:
            middle = (largest + failing) // 2
            largest, failing = (middle, failing) if self.fits(middle) else (largest, middle)
        below = [size for size in sizes if ceiling // 2 <= size < largest]
        return largest, sorted(size for size in below if not self.fits(size)), min(below, default=largest), step
