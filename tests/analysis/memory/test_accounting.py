from dataclasses import replace

import numpy as np
import pytest
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.model.accounting import HOST, NO_LIBRARY, NO_MARK
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.stacks import Frame


def accounts_of(story):
    return Analysis(story.trace()).accounts


def totals(groups):
    return [(group.name, group.bytes) for group in groups]


def test_slabs_are_reserved_and_their_blocks_are_live():
    story = Story()
    pool = story.pool(size=1 << 20)
    first = story.take(pool, 1000)
    story.take(pool + 1024, 3000)
    story.malloc(500)
    freed = story.free(first)
    accounts = accounts_of(story)
    assert (accounts.live().peak, accounts.live().peak_row, accounts.live().final) == (4500, freed - 1, 3500)
    assert accounts.reserved().peak == (1 << 20) + 500
    assert accounts.pools() == [0, pool.pool]
    assert [accounts.live(0, p).peak for p in accounts.pools()] == [500, 4000]
    assert [accounts.reserved(0, p).peak for p in accounts.pools()] == [500, 1 << 20]
    assert (len(accounts.live_at(freed - 1)), len(accounts.live_at(freed))) == (3, 2)


def test_nested_pools_count_once():
    story = Story()
    rmm = story.pool(size=1 << 20)
    cupy = story.builder.pool("cupy", "device")
    slab = story.take(rmm, 8192, within=cupy)
    story.take(replace(slab, pool=cupy), 1000)
    accounts = accounts_of(story)
    assert (accounts.live().peak, accounts.reserved().peak) == (1000, 1 << 20)
    assert (accounts.live(0, rmm.pool).peak, accounts.lent(0, rmm.pool).peak) == (0, 8192)
    assert (accounts.live(0, cupy).peak, accounts.reserved(0, cupy).peak) == (1000, 8192)
    assert accounts.pools() == [rmm.pool, cupy]


def test_a_slab_belongs_to_the_pool_of_its_blocks():
    story = Story()
    built = story.pool(size=4096)
    used = story.builder.pool("rmm", "pool")
    story.take(replace(built, pool=used), 256)
    idle = story.pool(size=8192)
    accounts = accounts_of(story)
    assert {pool: accounts.reserved(0, pool).peak for pool in accounts.pools()} == {used: 4096, idle.pool: 8192}


def test_devices_the_host_and_other_processes_are_kept_apart():
    story = Story()
    story.malloc(100)
    story.malloc(700, device=1)
    story.malloc(5000, Memory.PINNED)
    story.malloc(9000, flags=Flag.EXTERNAL)
    accounts = accounts_of(story)
    assert (accounts.devices, accounts.fullest) == ([0, 1], 1)
    assert [accounts.live(device).peak for device in (None, 0, HOST)] == [700, 100, 5000]


def test_a_trace_with_no_blocks():
    accounts = accounts_of(Story())
    assert (accounts.live().peak, accounts.live().peak_row, accounts.live().at(0), accounts.pools()) == (0, NONE, 0, [])
    nothing = accounts.live_at(0)
    assert accounts.by_site(nothing) == accounts.by_library(nothing) == accounts.by_mark(nothing) == []


def test_groups_by_site_and_library():
    story = Story()
    for _ in range(3):
        story.malloc(100, frames=[Frame("/env/site-packages/cudf/io.py", 9, "read"), Frame("/app/a.py", 4, "load")])
    story.malloc(1000, frames=[Frame("/app/a.py", 7, "main")])
    accounts = accounts_of(story)
    blocks = accounts.live_at(accounts.live().peak_row)
    assert totals(accounts.by_site(blocks)) == [("a.py:7 in main", 1000), ("a.py:4 in load", 300)]
    assert totals(accounts.by_library(blocks)) == [(NO_LIBRARY, 1000), ("cudf", 300)]


def test_a_native_site_loses_its_signature():
    story = Story()
    node = "torch::autograd::generated::MulBackward0::apply(std::vector<at::Tensor>&&)"
    story.malloc(100, stack=story.builder.stack([Frame("libtorch.so", 0, node, "/usr/lib/libtorch.so")]))
    assert totals(accounts_of(story).by_site(np.array([0]))) == [("MulBackward0::apply (libtorch.so)", 100)]


def test_a_block_belongs_to_the_innermost_range_of_its_thread_or_else_the_latest():
    story = Story()
    story.malloc(1)
    story.add(Op.MARK_BEGIN, label="step", value=1)
    story.add(Op.MARK_BEGIN, label="backward", value=2)
    story.malloc(20, thread=2)
    story.add(Op.MARK_BEGIN, label="load", value=3, thread=3)
    story.malloc(300)
    ended = story.add(Op.MARK_END, value=2)
    story.malloc(4000)
    story.malloc(50000, thread=3)
    accounts = accounts_of(story)
    groups = accounts.by_mark(accounts.live_at(accounts.live().peak_row))
    assert totals(groups) == [("load", 50000), ("step", 4000), ("backward", 320), (NO_MARK, 1)]
    assert accounts.marks.end.tolist() == [ended + 2, ended, ended + 2]
    assert accounts.marks.depth.tolist() == [0, 1, 0]


@pytest.mark.parametrize("span", [60, 5000])
@pytest.mark.parametrize("seed", range(5))
def test_curves_agree_with_counting_row_by_row(seed, span):
    random = np.random.default_rng(seed)
    starts = np.sort(random.choice(span, 40, replace=False))
    ends = np.where(random.random(40) < 0.2, NONE, starts + random.integers(0, span, 40))
    sizes = random.integers(0, 1 << 54, 40)
    rows = np.arange(2 * span)
    counted = (((starts <= rows[:, None]) & ((ends == NONE) | (ends > rows[:, None]))) * sizes).sum(axis=1)
    curve = Curve.of(starts, ends, sizes)
    assert curve.sample(rows).tolist() == counted.tolist()
    assert (curve.peak, curve.peak_row) == (counted.max(), counted.argmax())
    low, high = curve.envelope(np.arange(0, 2 * span + 1, 10))
    assert low.tolist() == counted.reshape(-1, 10).min(axis=1).tolist()
    assert high.tolist() == counted.reshape(-1, 10).max(axis=1).tolist()
