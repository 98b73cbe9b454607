"""Findings, details, tables and the flame graph."""

from story import Story

from allotrace.trace.schema import Op, Result
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, MIB


def racing():
    """A long run, in which one block is freed while another stream reads it."""
    story = Story()
    owner, reader, pool = story.stream(), story.stream(), story.pool()
    for _ in range(300):
        story.launch(owner)
    data = story.take(pool, MIB, owner)
    story.memset(data, owner)
    story.follow(reader, owner)
    use = story.launch(reader, data, kernel="consume")  # the late reader
    free = story.free(data)
    story.memset(story.take(pool, MIB, owner), owner)
    for _ in range(300):
        story.launch(owner)
    story.sync()
    return story, use, free


def test_a_race_is_zoomed_to_lit_up_and_given_its_missing_wait(viewer):
    story, use, free = racing()
    viewer.tell(story)
    window, lanes, error = viewer.window, viewer.plots.lanes, viewer.session.theme.error
    assert "free-race" in window.summary.toPlainText()
    assert not viewer.painted(lanes, error).any()

    viewer.press("Ctrl+2")
    viewer.follow(window.findings, "free-race")
    assert viewer.session.selection.finding.missing_wait == (use, free)
    assert lanes.edges[0] <= use < free < lanes.edges[-1] < lanes.edges[0] + 30
    assert viewer.session.selection.block == 1
    assert viewer.painted(viewer.plots.addresses, error).any()
    lit, (first, second) = viewer.painted(lanes, error), lanes.boxes_of(viewer.parts, [use, free])
    for box in (first, second):
        assert lit[int(box.center().y()), int(box.left()) - 3 : int(box.left())].any()
    between = (first.topRight() + second.bottomLeft()) / 2
    assert lit[int(between.y()) - 8 : int(between.y()) + 8, int(between.x()) - 8 : int(between.x()) + 8].any()

    text = window.details.toPlainText()
    assert "# the late reader" in text
    life = text[text.index("The block's life") :]
    places = [life.index(word) for word in ("Allocated", "cudaMemsetAsync", "consume", "Freed", "Next tenant")]
    assert places == sorted(places)


def test_out_of_memory_is_marked_on_the_curve(viewer):
    story = Story()
    story.malloc(12 * GIB)
    failed = story.add(Op.ALLOC, "cudaMalloc", size=8 * GIB, result=Result.OUT_OF_MEMORY)
    viewer.tell(story)
    memory = viewer.plots.memory
    point = viewer.at_row(memory, failed, memory.height() - 20)
    assert viewer.painted(memory, viewer.session.theme.error)[point.y()].any()
    assert "1 failed allocation" in viewer.window.summary.toPlainText()
    viewer.press("N")
    assert (viewer.session.selection.finding.kind, viewer.session.selection.row) == ("out-of-memory", failed)


def test_an_idle_pool_that_starves_a_request_stays_on_the_scale(viewer):
    story = Story()
    story.pool(size=15 * GIB)
    story.add(Op.ALLOC, "cudaMalloc", size=8 * GIB, result=Result.OUT_OF_MEMORY)
    viewer.tell(story)
    assert 0 < viewer.plots.memory.y_of(15 * GIB) < viewer.plots.memory.height() / 2
    assert viewer.window.flame.graph.notice == "The program got no block here."


def test_details_fold_library_frames_and_lead_to_the_next_tenant(viewer):
    story = Story()
    pool = story.pool()
    library = [Frame("/env/site-packages/torch/nn.py", line, f"layer{line}") for line in (1, 2, 3)]
    story.free(story.take(pool, 4096, frames=library))  # the first tenant
    story.take(pool, 512)
    viewer.tell(story)
    details = viewer.window.details
    viewer.search("#2")
    assert "# the first tenant" in details.toPlainText()
    assert "layer2" not in details.toPlainText()
    viewer.follow(details, "3 frames in torch")
    assert "nn.py:2 in layer2" in details.toPlainText()
    viewer.follow(details, "a 512")
    assert viewer.session.selection.block == 2
    assert "generation 2" in details.toPlainText()


def test_source_is_found_beside_a_trace_from_another_machine(viewer, tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/net.py").write_text("import torch\nweights = load()\n")
    (tmp_path / "net.py").write_text("import torch\nnot_this_one()\n")
    story = Story()
    story.malloc(frames=[Frame("/cluster/job/pkg/net.py", 2, "build")])
    viewer.tell(story)
    viewer.press("P")
    assert "net.py:2 in build  (local copy)" in viewer.window.details.toPlainText()
    assert "weights = load()" in viewer.window.details.toPlainText()


def test_events_are_searched_sorted_and_chosen(viewer):
    story = Story()
    blocks = [story.malloc(size) for size in (2048, 512, 4096)]
    use = story.launch(0, blocks[2], kernel="void ns::gather<int>(int*)", size=1024)
    viewer.tell(story)
    table = viewer.window.events.table
    assert viewer.search(hex(blocks[2].address + 100)) == [3, use]
    assert viewer.session.selection.row == 3
    viewer.press("Return")
    assert viewer.session.selection.row == use
    assert viewer.search("gather") == [use]
    assert viewer.cells(table, "Size") == [""]
    assert viewer.search("nowhere.py") == []
    assert viewer.search("test_panes.py malloc") == [1, 2, 3]
    viewer.sort(table, "Size")
    assert viewer.cells(table, "Size") == ["512 B", "2 KiB", "4 KiB"]
    viewer.sort(table, "Size")
    assert viewer.cells(table, "Size") == ["4 KiB", "2 KiB", "512 B"]
    viewer.click(table, table.visualRect(table.content.index(2, 2)).center())
    assert viewer.session.selection.row == 2
    viewer.press("Up")
    assert viewer.session.selection.row == 1
    for column in table.content.columns:
        viewer.sort(table, column.title)
        assert sorted(table.content.items) == [1, 2, 3]


def test_call_sites_and_the_flame_graph_follow_the_cursor(viewer):
    story = Story()
    load, fit = Frame("/app/job.py", 5, "load"), Frame("/app/job.py", 9, "fit")
    for size, frame in ((MIB, load), (MIB, load), (6 * MIB, fit)):
        last = story.malloc(size, frames=[frame])
    story.free(last)
    viewer.tell(story)
    window, graph = viewer.window, viewer.window.flame.graph

    def widths():
        return {
            path[-1].frame: box.width() / graph.width() for box, path in graph.boxes if path[-1].frame in (load, fit)
        }

    viewer.press("Ctrl+7")
    assert widths() == {fit: 0.75, load: 0.25}
    viewer.click(graph, next(box for box, path in graph.boxes if path[-1].frame == load).center().toPoint())
    assert widths() == {load: 1}

    viewer.press("Ctrl+6")
    assert viewer.cells(window.groups, "Live at the peak") == ["6 MiB", "2 MiB"]
    viewer.sort(window.groups, "Live at the end")
    assert viewer.cells(window.groups, "Live at the end") == ["0 B", "2 MiB"]
    viewer.click(window.groups, window.groups.visualRect(window.groups.content.index(1, 0)).center())
    assert viewer.session.selection.block == 0
    viewer.press("Ctrl+7")
    assert window.flame.caption.text() == "Live at event 1: 1 MiB in 1 block"
