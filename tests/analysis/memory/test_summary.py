import json

from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary, Totals
from allotrace.report.text.summary import render_summary
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.metadata import Device
from allotrace.trace.schema import Flag, Memory, Op
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, MIB


def line(number, function="main"):
    return {"frames": [Frame("/app/job.py", number, function)]}


def overview_of(story):
    return MemorySummary(Analysis(story.trace()))


def lines_of(story, **options):
    return [" ".join(text.split()) for text in render_summary(overview_of(story), **options).plain.splitlines()]


def prefetch(story, block, to=0, **fields):
    story.add(Op.PREFETCH, address=block.address, size=block.size, stream=story.default, value=to, **fields)


def test_the_peak_and_the_pools():
    story = Story()
    pool = story.pool(size=GIB)
    story.add(Op.MARK_BEGIN, label="load", value=1)
    table = story.take(pool, 300 * MIB, **line(4))
    story.add(Op.MARK_END, value=1)
    story.malloc(100 * MIB, **line(6))
    story.free(table)
    story.malloc(MIB, Memory.PINNED)
    assert overview_of(story).totals == Totals(8, 3, 0, 400 * MIB, 100 * MIB, True)
    assert {
        "300 MiB 75% 1 block job.py:4 in main",
        "300 MiB 75% 1 block rmm",
        "300 MiB 75% 1 block load",
        "device 0 rmm pool 300 MiB 1 GiB 300 MiB 1 GiB",
        "device 0 outside any pool 100 MiB 100 MiB 100 MiB 100 MiB",
        "host outside any pool 1 MiB 1 MiB 1 MiB 1 MiB",
    } <= set(lines_of(story))
    assert "100 MiB 25% 1 block (1 more)" in lines_of(story, top=1)


def test_growth_names_the_site_and_the_chart_keeps_a_spike():
    story = Story()
    for step in range(400):
        story.malloc(MIB, **line(7))
        story.free(story.malloc(8 * GIB if step == 5 else 50 * MIB, **line(8)))
    lines = lines_of(story, ascii_only=True)
    assert "+200 MiB job.py:7 in main" in lines
    assert "8.006 GiB | #" in lines
    assert "".join(lines).isascii()


def test_a_steady_run_shows_no_growth():
    story = Story()
    for _ in range(100):
        story.free(story.malloc(MIB))
    assert "No steady growth." in lines_of(story)


def test_bytes_copied_each_way():
    story = Story()
    device, other, pinned = story.malloc(1000), story.malloc(300), story.malloc(50, Memory.PINNED)
    for target, source in [(device, HOST), (device, pinned), (pinned, device), (other, device)]:
        story.copy(target, source)
    story.copy(other, device, size=7, flags=Flag.PEER, value=1)
    story.copy(HOST, device, result=1)
    assert overview_of(story).traffic == [
        ("host to device", 1050, 2, 1000),
        ("device to host", 50, 1, 0),
        ("device to device", 300, 1, 0),
        ("between devices", 7, 1, 0),
    ]


def test_managed_blocks_and_their_prefetches():
    story = Story()
    cold, warm, late, idle, sent_home = (story.malloc(4096, Memory.MANAGED, **line(k)) for k in range(1, 6))
    prefetch(story, warm)
    prefetch(story, idle, **line(20))
    prefetch(story, sent_home, to=-1)
    story.launch(story.default, cold, warm, late, sent_home, story.malloc(64))
    prefetch(story, late, **line(21))
    overview = overview_of(story)
    assert sorted(group.name for group in overview.unprefetched) == [f"job.py:{k} in main" for k in (1, 3, 5)]
    assert overview.unused_prefetches == [("job.py:20 in main", 4096, 1), ("job.py:21 in main", 4096, 1)]


def test_a_prefetched_slab_covers_its_blocks():
    story = Story()
    pool = story.pool(memory=Memory.MANAGED)
    story.take(pool, 256)
    prefetch(story, pool)
    story.launch(story.default, story.take(pool + 4096, 256))
    assert (overview_of(story).unprefetched, overview_of(story).unused_prefetches) == ([], [])


def test_the_command_exits_0_on_a_failed_run_and_prints_text_safely(allotrace, tmp_path):
    story = Story(complete=False, command=["job", "\x1b[2J"], notices=["[bold]\x07"])
    story.malloc(MIB, **line(1, "\x1b]0;x"))
    story.add(Op.ALLOC, size=99 * GIB, result=2)
    write_trace(story.trace(), tmp_path / "trace.arrow")
    text, report = allotrace("summary", "trace.arrow"), allotrace("summary", "trace.arrow", "--json")
    assert (text.returncode, "\x1b" in text.stdout, "[bold]\\x07" in text.stdout) == (0, False, True)
    totals = {"events": 3, "allocations": 1, "failed_allocations": 1, "peak_live_bytes": MIB, "complete": False}
    assert json.loads(report.stdout).items() >= {**totals, "live_at_exit_bytes": MIB}.items()


def test_a_trace_with_nothing_in_it():
    assert "No device memory was live." in lines_of(Story())
    assert overview_of(Story()).to_json()["peak"] is None


def test_a_folder_adds_up_processes_that_share_a_card_at_the_same_time(allotrace, tmp_path):
    for pid, (card, started, size) in enumerate([("A", 0, 300), ("A", 50, 400), ("A", 500, 600), ("B", 0, 650)]):
        story = Story(run="one", pid=pid, started=10**18 + started, devices=[Device(0, uuid=card)])
        story.free(story.malloc(size, time=10), time=100)
        write_trace(story.trace(), tmp_path / f"trace.{pid}.arrow")
    report = json.loads(allotrace("summary", ".", "--json").stdout)
    assert (report["allocations"], report["peak_live_bytes"]) == (4, 700)
    assert [process["peak_live_bytes"] for process in report["processes"]] == [300, 400, 600, 650]
    assert "peak live 700 B on the fullest card" in allotrace("summary", ".").stdout


def test_page_faults_and_migrations_by_call_site_and_block():
    story = Story()
    first, second = (story.malloc(4 * MIB, Memory.MANAGED, **line(1)) for _ in range(2))
    other = story.malloc(MIB, Memory.MANAGED, **line(2))
    assert "paging" not in overview_of(story).to_json()
    story.add(Op.PAGE_FAULT, address=first.address + 4096, value=7)
    for block, size, to in [(first, 2 * MIB, 0), (second, MIB, 0), (other, 4096, -1), (first, MIB, -1), (HOST, 5, 0)]:
        story.add(Op.MIGRATION, address=block.address, size=size, value=to)
    paging = overview_of(story).to_json()["paging"]
    assert [paging[key] for key in ("faults", "bytes_to_device", "bytes_to_host")] == [7, 3 * MIB + 5, MIB + 4096]
    assert [tuple(site.values()) for site in paging["by_site"]] == [
        ("job.py:1 in main", 7, 3 * MIB, MIB),
        ("job.py:2 in main", 0, 0, 4096),
        ("(no known block)", 0, 5, 0),
    ]
    assert "7 2 MiB 1 MiB block 0, 4 MiB from job.py:1 in main" in lines_of(story)
