"""`view --follow`, on real programs. The tests make each poll themselves, in place of the timer."""

import numpy as np
import pytest

from allotrace.analysis import Analysis
from allotrace.live.live_analysis import LiveAnalysis
from allotrace.trace.arrow import writer
from allotrace.trace.outline import outliner


@pytest.fixture
def follow(viewer, monkeypatch):
    from allotrace.viewer.loading import following, long_loader
    from allotrace.viewer.loading.preview import Reading

    monkeypatch.setattr(writer, "BATCH_ROWS", 200)
    monkeypatch.setattr(outliner, "STRETCH", 8)
    monkeypatch.setattr(long_loader, "MOST_IN_VIEW", 300)
    monkeypatch.setattr(long_loader, "LEAST_MARGIN", 10)
    monkeypatch.setattr(long_loader, "STILL_SECONDS", 0)
    monkeypatch.setattr(following, "POLLING_SECONDS", 1000)

    def poll(path=None):
        if path:
            viewer.session.loader.open(Reading(path, follows=True))
        else:
            assert viewer.session.loader.following.timer.isActive()
            viewer.session.loader.following.timer.timeout.emit()
        viewer.settle()
        return viewer.window.summary.toPlainText().replace("\N{NO-BREAK SPACE}", " ")

    return poll


def test_the_window_keeps_up_with_a_program_to_its_end(viewer, follow, program, obedient):
    (process := obedient()).do("first = cu.malloc(1000); cu.malloc(24)")
    text, memory, session = follow(program.folder / "trace.arrow"), viewer.plots.memory, viewer.session
    assert text.startswith("trace.arrow\n")
    assert "Following the running program" in text and "Live now: 1 KiB" in text and "Incomplete" not in text

    notices = set()
    viewer.plots.lanes.described.connect(lambda: notices.add(viewer.plots.lanes.notice))
    process.do("cu.malloc(1024)")
    assert "Live now: 2 KiB" in follow() and memory.live.max() == 2048 and notices == {""}

    process.do("cu.steps(1, 300)")
    follow()
    assert session.view == viewer.parts.axis.whole and memory.least is not None and memory.live.max() == 2048 + 299

    # A view of the end moves along, and any other stays.
    count = viewer.parts.count
    session.set_by_time(False)
    session.set_view(count - 50, count + 1)
    process.do("cu.steps(300, 400)")
    follow()
    assert session.view == pytest.approx((count + 250, count + 301)) and not viewer.plots.lanes.notice
    session.set_view(250, 300)
    viewer.settle()
    parts = viewer.parts
    process.do("cu.call('cuMemFree_v2', first)")
    follow()
    assert session.view == (250, 300) and viewer.parts is parts

    process.communicate()
    text, whole = follow(), Analysis(program.trace())
    assert "Following" not in text and "Incomplete" not in text and "Live at the end: 1.023 KiB" in text
    outline = viewer.parts.whole.outline
    assert np.array_equal(outline.curves(0).high, whole.accounts.live().envelope(outline.edges)[1])
    viewer.press("F5")
    assert not session.long and len(viewer.parts.analysis.events) == len(whole.events)


def test_a_finding_appears_while_the_program_runs(viewer, follow, program, obedient, monkeypatch):
    (process := obedient()).do("block = cu.malloc(1024); stream = cu.stream(); kernel = cu.Kernel('k', 8)")
    process.do("cu.steps(1, 200)")
    assert "No findings" in follow(program.folder)
    process.do("cu.call('cuMemFree_v2', block); kernel(stream, block); cu.steps(200, 300)")
    assert "use-after-free" in follow()
    viewer.session.set_by_time(False)  # by the clock, a pause would bring more events into view than are drawn
    viewer.press("N")
    assert [tag.text[:2] for tag in viewer.plots.lanes.tags][:2] == ["1.", "2."]
    counts, add = [], LiveAnalysis.add
    monkeypatch.setattr(LiveAnalysis, "add", lambda *a, **k: counts.append(sum(map(len, a[1]))) or add(*a, **k))
    process.do("cu.steps(300, 400)")
    assert follow().count("use-after-free") == 1 and viewer.session.selection.finding is viewer.parts.findings[0]
    assert counts == [300]
    process.communicate()
    follow()
    assert viewer.parts.findings == Analysis(program.trace()).findings


def test_it_starts_again_when_the_size_cap_has_dropped_what_it_had_not_read(
    viewer, follow, program, obedient, monkeypatch
):
    monkeypatch.setattr(writer, "BATCH_ROWS", 1 << 17)
    monkeypatch.setattr(outliner, "STRETCH", 1024)
    (process := obedient(ALLOTRACE_MAX_SIZE="4MiB")).do("cu.malloc(1 << 20); cu.malloc(1 << 20)")
    follow(program.folder / "trace.arrow")
    before = viewer.parts.trace
    process.do("cu.steps(1, 40_000)")
    assert "Live now: 2 MiB" in follow() and viewer.parts.trace is not before


def test_a_finished_trace_just_opens(viewer, follow, program):
    program.record("\ncu.malloc(1024)")
    assert "Following" not in follow(program.folder) and not viewer.session.long
