"""The changes that might cure a failed request: each as the line to write, and as a layout to replay."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np

from allotrace.analysis.memory.oom_diagnosis import Cause, OomDiagnosis
from allotrace.analysis.model.call_sites import is_users
from allotrace.arrays import append
from allotrace.replay.layout import LIMITS, SEEDS, Layout, changes, joined
from allotrace.replay.libraries.base import number
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.requests import ChangeKind, Kind
from allotrace.replay.spec import Spec
from allotrace.replay.torch_settings import setting_text
from allotrace.replay.trial_run import TrialRun
from allotrace.trace.ids import SiteId
from allotrace.trace.schema import NONE
from allotrace.units import MIB, format_bytes

_SPLIT_SIZES: Final = (32 * MIB, 128 * MIB, 512 * MIB)
_MARGIN: Final = 10
"""A size that is suggested is larger than the least that fits by one part in this many."""
_EMPTY_CACHE: Final = {"torch": "torch.cuda.empty_cache()", "cupy": "cupy.get_default_memory_pool().free_all_blocks()"}
_USE_ASYNC: Final = {
    "torch": "set PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
    "rmm": "call rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())",
    "cupy": "call cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)",
}


class Trial(NamedTuple):
    setting: str  # equal for trials that differ only in a value
    change: str
    layout: Layout


def remedies_to_try(device: RecordedDevice, diagnosis: OomDiagnosis, layout: Layout, run: TrialRun) -> Iterator[Trial]:
    """Those that ask least of the user come first."""
    lister = _Lister(device, diagnosis, layout, run)
    yield from lister.pending_frees()
    yield from lister.idle_pools()
    if lister.asker >= 0:
        yield from lister.torch_settings()
        if diagnosis.weights.would_fit:
            yield from lister.empty_own_cache()
            yield from lister.one_slab()
        yield from lister.stream_ordered()
        yield from lister.higher_limit()
    yield from lister.other_processes()


class _Lister:
    def __init__(self, device: RecordedDevice, diagnosis: OomDiagnosis, layout: Layout, run: TrialRun) -> None:
        self._device, self._diagnosis, self._layout, self._run = device, diagnosis, layout, run
        self._recorded, self._analysis = device.allocators, device.allocators.analysis
        self.asker = int(layout.owners[run.last])
        """The allocator that refused, or a negative number for a direct call."""
        self._spec = layout.specs[self.asker] if self.asker >= 0 else Spec("cuda")
        self._limit = layout.limit_at(run.last, self.asker) if self.asker >= 0 else None
        self._sites = self._analysis.sites.site[self._analysis.events.stack[self._recorded.rows[: run.last + 1]]]

    def _with_spec(self, allocator: int, spec: Spec, keeps_slabs: bool = False) -> Layout:
        layout = self._layout if keeps_slabs else self._layout.without(SEEDS, allocator)
        return replace(layout, specs=[spec if each == allocator else old for each, old in enumerate(layout.specs)])

    def _before_line(self, request: int) -> tuple[np.ndarray, str] | None:
        """Where each run of this request's line begins, and the line's name. None unless it is the user's."""
        site = SiteId(self._sites[request])
        if site < 0 or not is_users(self._analysis.trace.stacks.frames[site]):
            return None
        asked = np.flatnonzero(np.isin(self._device.requests["kind"][: len(self._sites)], (Kind.ALLOCATE, Kind.HOLD)))
        is_its = self._sites[asked] == site
        starts = asked[is_its & ~append(False, is_its[:-1])]
        # A helper's line may run twice in a row, for two callers.
        again, rows, same_line = (
            np.flatnonzero(is_its[1:] & is_its[:-1]),
            self._recorded.rows[asked],
            self._analysis.failures.same_line,
        )
        again = again[np.diff(self._analysis.events.stack[rows])[again] != 0].tolist()
        starts = np.union1d(
            starts, [asked[each + 1] for each in again if not same_line(rows[each], rows[each + 1])]
        ).astype(int)
        starts = starts[self._recorded.rows[starts] >= self._device.start]
        return starts, self._analysis.sites.name(site)

    def pending_frees(self) -> Iterator[Trial]:
        if not self._diagnosis.pending_in_driver:
            return
        line = self._before_line(self._run.last)
        ordered = [each for each, spec in enumerate(self._layout.specs) if spec.base == "async"]
        settled = self._layout.adding(
            *(changes(ChangeKind.SETTLE, self._run.last, each, stream=NONE) for each in ordered)
        )
        where = line[1] if line else "this request"
        yield Trial(
            "sync", f"wait for the stream that freed the blocks, with cudaStreamSynchronize, before {where}", settled
        )

    def idle_pools(self) -> Iterator[Trial]:
        line = self._before_line(self._run.last)
        for other, allocator in enumerate(self._recorded):
            spec = self._layout.specs[other]
            if other == self.asker or not self._diagnosis.idle.get(allocator.pool):
                continue
            if spec.name in _EMPTY_CACHE:
                when, where = line or (self._run.last, "this request")
                emptied = self._layout.adding(changes(ChangeKind.TRIM, when, other))
                yield Trial(f"empty {other}", f"call {_EMPTY_CACHE[spec.name]} before {where}", emptied)
            if spec.pool.library == "rmm" and self._spec.library.use_rmm:
                yield self._shared(self.asker, other)
            elif self._spec.pool.library == "rmm" and self._spec.upstream and spec.library.use_rmm:
                yield self._shared(other, self.asker)
            if spec.name == "pool":
                yield Trial(
                    f"shrink {other}",
                    "give RMM's pool initial_pool_size=0 and no maximum_pool_size",
                    self._grown_on_demand(other),
                )

    def _grown_on_demand(self, pool: int) -> Layout:
        layout = self._with_spec(pool, replace(self._layout.specs[pool], options={"initial": 0}))
        return layout.without([ChangeKind.MAX], pool)

    def _shared(self, guest: int, pool: int) -> Trial:
        layout = self._layout.without([*SEEDS, *LIMITS], guest).without([ChangeKind.BUILD, ChangeKind.DESTROY], pool)
        is_moved = (layout.owners == guest) & (self._device.requests["kind"] <= Kind.RELEASE)
        layout = replace(
            layout, owners=np.where(is_moved, np.int32(pool), layout.owners), slab_addresses=layout.slab_addresses[:0]
        )
        return Trial("share", f"let both libraries use RMM's pool: {layout.specs[guest].library.use_rmm}", layout)

    def torch_settings(self) -> Iterator[Trial]:
        spec = self._spec
        if spec.name != "torch":
            return
        kept = {key: value for key, value in spec.options.items() if key not in ("max_split", "divisions")}
        tries = [("expandable", kept | {"expandable": 1})]
        if not spec.options.get("expandable"):
            sizes = [size for size in _SPLIT_SIZES if size >= spec.options.get("segment", 0)]
            tries += [("split", {**spec.options, "max_split": size}) for size in sizes]
        for setting, options in tries:
            if options != spec.options:
                layout = self._with_spec(
                    self.asker,
                    replace(spec, options=options),
                    options.get("expandable") == spec.options.get("expandable"),
                )
                yield Trial(setting, f"set PYTORCH_CUDA_ALLOC_CONF={setting_text(options)}", layout)

    def empty_own_cache(self) -> Iterator[Trial]:
        """Before the lines whose blocks settled in cached slabs, and so kept the pool from giving those back."""
        pool = self._recorded[self.asker].pool
        if self._spec.name not in _EMPTY_CACHE or not self._diagnosis.unused.get(pool):
            return
        occupancy = self._diagnosis.occupancy(pool)
        pins = occupancy.pins[np.argsort(-occupancy.pinned, kind="stable")][:16]
        requests = self._recorded.request_at(self._analysis.blocks.alloc[pins])
        for request in list({self._sites[each]: each for each in requests.tolist()}.values())[:2]:
            if (line := self._before_line(request)) and len(line[0]):
                layout = self._layout.adding(changes(ChangeKind.TRIM, line[0], self.asker))
                yield Trial("empty", f"call {_EMPTY_CACHE[self._spec.name]} before {line[1]}", layout)

    def one_slab(self) -> Iterator[Trial]:
        """RMM's pool cannot join free ranges of two slabs."""
        if self._spec.name != "pool":
            return
        size = (
            self._limit
            or (self._diagnosis.slab_bytes(self._recorded[self.asker].pool) + self._diagnosis.free)
            // (64 * MIB)
            * 64
            * MIB
        )
        if (size := size // MIB * MIB) > self._spec.options["initial"]:
            sizes = f"initial_pool_size={number(size)}, maximum_pool_size={number(size)}"
            yield Trial(
                "slab",
                f"make RMM's pool one slab, with {sizes}",
                self._with_spec(self.asker, self._spec.having(initial=size, max=size)),
            )

    def stream_ordered(self) -> Iterator[Trial]:
        library = self._spec.pool.library
        if self._spec.base != "cuda" or not self._spec.upstream or self._diagnosis.cause != Cause.FRAGMENTATION:
            return
        layout = self._with_spec(self.asker, Spec("async")).without(
            [*LIMITS, ChangeKind.BUILD, ChangeKind.DESTROY], self.asker
        )
        if self._limit:
            layout = layout.adding(changes(ChangeKind.LIVE_LIMIT, NONE, self.asker, size=self._limit))
        yield Trial("async", _USE_ASYNC[library], layout)

    def higher_limit(self) -> Iterator[Trial]:
        if (
            not self._limit
            or not self._diagnosis.limiting_pool
            or not (short := self._run.shortfall(self._layout, 4, self.asker))
        ):
            return
        for size in ((self._limit + short) * (_MARGIN + 1) // _MARGIN, self._limit + short):
            size = -(-size // MIB) * MIB
            if self._run.fits(layout := self._layout.widened(size - self._limit, self.asker)):
                break
        yield Trial("limit", f"raise the limit to {format_bytes(size)}: {self._limit_code(size, layout)}", layout)

    def _limit_code(self, size: int, layout: Layout) -> str:
        own = layout.changes[layout.changes["allocator"] == self.asker]
        if size in own["size"][np.isin(own["kind"], LIMITS[1:])]:
            return f"LimitingResourceAdaptor(upstream, {number(size)})"
        spec = next((link for link in layout.specs[self.asker] if link.limit), self._spec)
        if spec.name == "torch":
            return f"torch.cuda.set_per_process_memory_fraction(({number(size)}) / torch.cuda.mem_get_info()[1])"
        if spec.name == "cupy":
            return f"cupy.get_default_memory_pool().set_limit(size={number(size)})"
        if spec.name == "arena":
            return f"arena_size={number(size)}"
        is_one_slab = spec.options.get("initial") == spec.options.get("max")
        return f"{f'initial_pool_size={number(size)}, ' if is_one_slab else ''}maximum_pool_size={number(size)}"

    def other_processes(self) -> Iterator[Trial]:
        readings = self._device.room.readings
        if self._diagnosis.cause != Cause.OTHER_PROCESS or not readings.is_shared:
            return
        others = (readings.outside or 0) - (readings.context or 0)
        alone = self._layout.without([ChangeKind.ROOM])
        alone = replace(
            alone,
            changes=joined(changes(ChangeKind.ROOM, size=readings.total - (readings.context or 0)), alone.changes),
        )
        change = (
            f"stop the card's other processes, which hold about {format_bytes(others)} (see nvidia-smi), or choose "
            "another card with CUDA_VISIBLE_DEVICES"
        )
        yield Trial("others", change, alone)
