"""The comparison of allocators."""

import numpy as np
from paths import ROOT
from story import Story

from allotrace.replay.recommend import CANDIDATES, recommend
from allotrace.replay.replayer import Replayer
from allotrace.units import GIB, MIB


def pooled():
    story = Story()
    pool = story.pool(size=64 * MIB)
    story.take(pool, 10 * MIB, 0)
    story.take(pool + 32 * MIB, 30 * MIB, 0)
    story.sync()
    return story


def replay(viewer, spec):
    """Ctrl+3 selects the old text, so typing replaces it."""
    from PySide6.QtTest import QTest
    from PySide6.QtWidgets import QApplication

    viewer.press("Ctrl+3")
    QTest.keyClicks(QApplication.focusWidget(), spec)
    viewer.press("Return", "Esc")
    return viewer.window.what_if.page


def row_of(viewer, spec):
    table = viewer.window.what_if.table
    place = viewer.cells(table, "Allocator").index(spec)
    return {column.title: viewer.cells(table, column.title)[place] for column in table.content.columns}


def test_a_replays_curve_and_failure_are_drawn_over_the_recording(viewer):
    viewer.tell(pooled())
    memory, spec = viewer.plots.memory, "pool,initial=128MiB"
    page = replay(viewer, spec)
    assert memory.overlays[spec].max() == 128 * MIB
    drawn = viewer.painted(memory, viewer.session.overlay_colours()[spec])
    assert np.abs(np.nonzero(drawn[:, drawn.shape[1] // 2])[0] - memory.y_of(128 * MIB)).min() <= 2
    assert "Runs to the end" in page.toPlainText()
    assert (row_of(viewer, spec)["Outcome"], row_of(viewer, spec)["Reserved"]) == ("fits", "128 MiB")

    replay(viewer, small := "pool,initial=16MiB,max=16MiB")
    assert row_of(viewer, small)["Outcome"] == "fails at event 3"
    viewer.follow(page, "out-of-memory")
    assert viewer.session.selection.row == 3
    assert "replay under pool,initial=16MiB" in viewer.window.details.toPlainText()
    viewer.follow(page, "remove")
    assert spec in memory.overlays and small not in memory.overlays

    replay(viewer, "poool")
    assert "no allocator named 'poool'" in page.toPlainText() and "poool" not in memory.overlays


def test_the_table_compares_allocators_in_the_recorded_room_and_recommends_one(viewer):
    viewer.open(ROOT / "tests/data/recordings/default/oom_fragmented-bug.arrow")
    viewer.press("Ctrl+3")
    page, failed = viewer.window.what_if, viewer.parts.findings[0].ops[0].event
    results = [Replayer(viewer.parts.analysis, "model").run(spec) for spec in (None, *CANDIDATES)]
    assert viewer.cells(page.table, "Allocator") == ["as recorded", *CANDIDATES]
    assert row_of(viewer, "as recorded")["Outcome"] == f"fails at event {failed}"
    assert row_of(viewer, "torch,expandable=true")["Outcome"] == "fits"
    best, text = recommend(results), page.page.toPlainText().replace("\N{NO-BREAK SPACE}", " ")
    assert f"Recommended: {best.mr}. {best.reason}" in text and results[0].room.sentence in text
    assert list(viewer.plots.memory.overlays) == [best.mr]
    for row in range(len(results)):
        viewer.click(page.table, page.table.visualRect(page.table.content.index(row, 0)).center())
    assert len(set(viewer.session.overlay_colours().values())) == len(viewer.session.overlays) == 6


def test_a_huge_pool_stays_off_the_scale_until_r_is_pressed(viewer):
    viewer.tell(pooled())
    memory = viewer.plots.memory
    replay(viewer, "pool,initial=12GiB")
    assert "pool,initial=12GiB, 12 GiB" in memory.remark and memory.y_of(0) - memory.y_of(40 * MIB) > 20
    viewer.press("R")  # Esc has left the field
    assert memory.remark == "" and memory.y_of(12 * GIB) > 0


def test_each_replay_has_its_own_address_map(viewer):
    viewer.tell(pooled())
    pane, page = viewer.plots.addresses, viewer.window.what_if

    def block_at(mebibytes):
        y = pane.sheet(viewer.parts).y_of(np.array(mebibytes * MIB))
        viewer.click(pane, viewer.point(pane, pane.area.width() - 5, y))
        return viewer.session.selection.block

    assert [block_at(5), block_at(20), block_at(50)] == [1, 0, 2]
    replay(viewer, "pool,initial=64MiB")
    assert viewer.plots.titled["Address map"].legend.entries[1].text == "under pool,initial=64MiB"
    assert [block_at(5), block_at(20), block_at(50)] == [1, 2, -1]
    viewer.press("Ctrl+5")
    assert page.page.chosen and block_at(50) == 2


def test_a_cards_size_replays_every_row_and_no_flag_is_mentioned(viewer):
    story = Story(devices=[])
    story.malloc(3 * GIB)
    viewer.tell(story)
    page = viewer.window.what_if
    replay(viewer, "pool,initial=1GiB")
    assert set(viewer.cells(page.table, "Outcome")) == {"fits"}
    assert "card's size" in page.page.toPlainText() and "--" not in page.page.toPlainText()
    for text, words in (("2", "as in 2GiB"), ("2GiB", "Fails at")):
        page.card.setText(text)
        page.card.setFocus()
        viewer.press("Return")
        assert words in page.page.toPlainText()
    assert set(viewer.cells(page.table, "Outcome")) == {"fails at event 1"} and len(page.trials) > 2


def test_a_race_that_only_a_pool_would_have(viewer):
    story = Story()
    reader, data = story.stream(), story.malloc(MIB)
    story.memset(data, story.default)
    story.sync()
    use = story.launch(reader, data)
    free = story.free(data)  # cudaFree waits for the reader
    story.memset(story.malloc(MIB), story.default)
    story.sync()
    viewer.tell(story)
    assert "free-race" not in viewer.window.summary.toPlainText()
    viewer.follow(replay(viewer, "pool,initial=16MiB"), "free-race")
    selection = viewer.session.selection
    assert (selection.finding.missing_wait, selection.life.free) == ((use, free), free)
    assert viewer.painted(viewer.plots.lanes, viewer.session.theme.severity(selection.finding.severity)).any()
