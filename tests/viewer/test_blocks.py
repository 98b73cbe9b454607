"""The table of live blocks, search by size, the bottom-up tree, and the way to the source."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from paths import ROOT
from story import Story
from workers import at

from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.analysis.memory.groupings import group_blocks
from allotrace.analysis.model.roles import Role
from allotrace.errors import UserError
from allotrace.trace.stacks import Frame
from allotrace.units import KIB, MIB, format_bytes
from allotrace.viewer.editor import editor_arguments


def test_the_live_blocks_follow_the_cursor_and_are_sorted_searched_and_chosen(viewer):
    from PySide6.QtTest import QTest

    story = Story()
    blocks = [story.malloc(size, **at(line)) for size, line in ((2 * MIB, 9), (KIB, 5), (6 * MIB, 7))]
    freed = story.free(blocks[2])
    viewer.tell(story)
    page, table = viewer.window.blocks, viewer.window.blocks.table
    viewer.press("Ctrl+8")
    assert viewer.cells(table, "Size") == ["6 MiB", "2 MiB", "1 KiB"]
    assert viewer.cells(table, "Freed") == [str(freed), "never", "never"]
    viewer.sort(table, "Call site")
    assert viewer.cells(table, "Call site") == [f"job.py:{line} in main" for line in (5, 7, 9)]
    viewer.click(table, table.visualRect(table.content.index(2, 0)).center())
    assert (viewer.session.selection.block, len(table.content.items)) == (0, 3)

    viewer.press("Ctrl+F")
    QTest.keyClicks(page.query, ">1MiB")
    viewer.press("Return")
    assert page.caption.text() == "Live at event 3 and matching: 8 MiB in 2 blocks"
    assert viewer.cells(table, "Size") == ["6 MiB", "2 MiB"]
    viewer.press("Esc", "Right")
    assert page.caption.text() == "Live at event 4: 2.001 MiB in 2 blocks"


def test_events_are_searched_by_size(viewer):
    story = Story()
    small, large = story.malloc(MIB), story.malloc(3 * MIB)
    story.launch(0, large, size=4 * MIB)  # threads, not bytes
    copy, free = story.copy(large, small), story.free(large)
    viewer.tell(story)
    assert viewer.search(">1MiB") == [2, free]
    assert viewer.search(">= 1 MiB <2M") == [1, copy]
    assert viewer.search(">1parsec") == [] and "not a size" in viewer.window.events.table._notice


def test_the_bottom_up_tree_starts_from_the_calls_that_allocate(viewer):
    helper, load, fit = (Frame("/app/job.py", line, name) for line, name in ((2, "zeros"), (5, "load"), (9, "fit")))
    library = Frame("/env/site-packages/torch/nn.py", 1, "empty")
    story = Story()
    for size, frames in ((1, [library, helper, load]), (4, [helper, fit]), (3, [fit])):
        story.malloc(size * MIB, frames=frames)
    viewer.tell(story)
    viewer.press("Ctrl+B")
    tree = viewer.window.bottom_up.tree

    def children(item):
        return [[item.child(k).text(column) for column in range(4)] for k in range(item.childCount())]

    assert children(tree.invisibleRootItem()) == [
        ["job.py:2 in zeros", "5 MiB", "62.5%", "2"],
        ["job.py:9 in fit", "3 MiB", "37.5%", "1"],
    ]
    viewer.click(tree, tree.visualItemRect(tree.topLevelItem(0)).center())
    assert [row[:2] for row in children(tree.topLevelItem(0))] == [
        ["job.py:9 in fit", "4 MiB"],
        ["job.py:5 in load", "1 MiB"],
    ]


def test_source_opens_in_the_users_editor_under_a_source_root_that_is_remembered(
    new_viewer, qtbot, tmp_path, monkeypatch
):
    from PySide6.QtWidgets import QFileDialog

    source, opened = tmp_path / "checkout/pkg/a b;$(c).py", tmp_path / "opened"
    source.parent.mkdir(parents=True)
    source.write_text("import torch\nweights = load()\n")
    script = (
        f"import json, os, sys; json.dump(sys.argv[1:], open('{opened}~', 'w')); os.rename('{opened}~', '{opened}')"
    )
    monkeypatch.setenv("VISUAL", shlex.join([sys.executable, "-Sc", script]))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path / "checkout"))
    story = Story()
    story.malloc(frames=[Frame(f"/cluster/job/pkg/{source.name}", 2, "build")])
    viewer = new_viewer(roomy=True)
    viewer.tell(story)
    viewer.press("P")
    viewer.follow(viewer.window.details, "find")
    assert "weights = load()" in viewer.window.details.toPlainText()
    viewer.press("E")
    qtbot.waitUntil(opened.exists, timeout=30_000)
    assert json.loads(opened.read_text()) == ["+2", str(source)]

    monkeypatch.setenv("VISUAL", "no-such-editor")
    monkeypatch.delenv("ALLOTRACE_SOURCE_ROOT")
    viewer = new_viewer()
    viewer.tell(story)
    viewer.press("P")
    viewer.follow(viewer.window.details, "edit")
    assert "cannot run no-such-editor" in viewer.complaint().text()


def test_each_editor_is_given_the_line_in_its_own_way():
    file = Path("/a/{line}.py")
    assert editor_arguments("/usr/bin/code -r", file, 7) == ["/usr/bin/code", "-r", "--goto", "/a/{line}.py:7"]
    assert editor_arguments("mine '-at={line}' {file}", file, 7) == ["mine", "-at=7", "/a/{line}.py"]
    with pytest.raises(UserError, match="cannot be read"):
        editor_arguments("'vim", file, 7)


def test_a_training_run_opens_by_role_and_g_regroups_every_pane(viewer):
    viewer.open(ROOT / "tests/data/recordings/default/clean_torch_training-ok.arrow")
    window, analysis = viewer.window, viewer.parts.analysis
    at_peak = analysis.accounts.live_at(analysis.accounts.live().peak_row)
    viewer.press("Ctrl+6")
    for key in ("role", "module", "site", "stream"):
        largest = group_blocks(analysis, at_peak, key)[0]
        assert window.bar.grouping.currentText() == (title := GROUPINGS[key].capitalize())
        assert viewer.cells(window.groups, title)[0] == largest.name in window.summary.toPlainText()
        assert viewer.cells(window.groups, "Live at the peak")[0] == format_bytes(largest.bytes)
        colour = viewer.session.theme.bands[viewer.parts.holdings.colour[largest.largest]]
        assert all(viewer.painted(pane, colour).any() for pane in (viewer.plots.memory, viewer.plots.addresses))
        viewer.press("G")
    assert {band.name: band.colour for band in viewer.parts.holdings.bands}["workspace"] == Role.WORKSPACE


def test_live_blocks_have_their_shape_and_holder_and_are_found_by_them(viewer):
    viewer.open(ROOT / "tests/data/recordings/default/logits_pile_up-bug.arrow")
    viewer.press("Ctrl+8")
    page = viewer.window.blocks
    page.query.setText("predictions float32")
    page.query.returnPressed.emit()
    viewer.settle()
    holders, shapes = viewer.cells(page.table, "Holder"), viewer.cells(page.table, "Shape")
    assert holders == ["evaluate(): predictions"] and shapes[0].startswith("float32[")
    viewer.click(page.table, page.table.visualRect(page.table.content.index(0, 0)).center())
    assert f"Shape: {shapes[0]}" in viewer.window.details.toPlainText()
