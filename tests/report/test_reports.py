"""The report's file, SARIF and `diff`."""

import json

import pytest
from workers import at, fail, save, worker

from allotrace.analysis.findings.finding import KINDS
from allotrace.export.sarif import MEANINGS
from allotrace.report.text.tables import table
from allotrace.trace.schema import Op
from allotrace.units import GIB, MIB

MARKUP = "</title></pre>\"'><script>document.title='run'</script><img src=x>[a](b){0}"


def hostile(number):
    story = worker(number, worker=f"{number}{MARKUP}", command=[MARKUP], notices=[MARKUP], settings={MARKUP: MARKUP})
    story.add(Op.MARK_BEGIN, label=MARKUP, value=1)
    story.malloc((1 + 9 * number) * GIB, **at(3, MARKUP, f"/app/{MARKUP}.py"))
    fail(story, 20 * GIB, GIB, **at(4, MARKUP))
    return story


def test_a_report_replaces_an_earlier_report_and_nothing_else(allotrace, tmp_path):
    save(tmp_path / "run", worker(0))
    (tmp_path / "index.html").write_text("mine")
    assert [allotrace("report", "run", "-o", name).returncode for name in ("a.html", "a.html", "index.html")] == [
        0,
        0,
        2,
    ]
    assert (tmp_path / "index.html").read_text() == "mine"


def program(*sizes, first_line=3, double_free=False, folder="/ci/1", number=0):
    story, file = worker(number), f"{folder}/src/job.py"
    blocks = [story.malloc(size * MIB, **at(first_line + line, file=file)) for line, size in enumerate(sizes)]
    for block in blocks:
        story.free(block, **at(first_line + 20, file=file))
    if double_free:
        story.free(blocks[0], result=1, **at(first_line + 21, file=file))
    return story


def test_sarif_places_a_finding_in_the_checkout_wherever_the_program_ran(allotrace, tmp_path):
    (tmp_path / "src").mkdir(), (tmp_path / "src/job.py").touch()
    save(tmp_path / "a", program(1, double_free=True), program(1, double_free=True, number=1))
    save(tmp_path / "b", program(1, double_free=True, first_line=50))
    done = allotrace("check", "a", "--sarif")
    (run,) = json.loads(done.stdout)["runs"]
    result = run["results"][0]
    assert (done.returncode, result["level"], result["occurrenceCount"]) == (1, "error", 2)
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "invalid-free"
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/job.py", "uriBaseId": "SRCROOT"},
        "region": {"startLine": 24},
    }
    moved = json.loads(allotrace("check", "b", "--sarif").stdout)["runs"][0]["results"][0]
    assert moved["partialFingerprints"] == result["partialFingerprints"]
    assert MEANINGS.keys() == set(KINDS)


def test_sarif_holds_no_link_and_no_placeholder_from_a_trace(allotrace, tmp_path):
    save(tmp_path, hostile(0))
    message = json.loads(allotrace("check", ".", "--sarif").stdout)["runs"][0]["results"][0]["message"]["text"]
    assert "[a] (b){{0}}" in message and "](" not in message


def diff(allotrace, tmp_path, before, after, *flags):
    save(tmp_path / "a", before), save(tmp_path / "b", after)
    done = allotrace("diff", "a", "b", "--json", *flags)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("sizes", "changes"),
    [
        ((10, 20, 30), []),
        ((10, 25, 30), [("job.py:9 in main", 20, 25)]),
        ((10, 7, 20, 30), [("job.py:9 in main", 0, 7)]),
        ((10, 30), [("job.py:4 in main (only before)", 20, 0)]),
    ],
)
def test_diff_follows_call_sites_through_an_edit(allotrace, tmp_path, sizes, changes):
    status, report = diff(allotrace, tmp_path, program(10, 20, 30), program(*sizes, first_line=8, folder="/ci/2"))
    assert (status, report["peak_live_bytes"]) == (0, {"before": 60 * MIB, "after": sum(sizes) * MIB})
    assert [(site["name"], site["before"] // MIB, site["after"] // MIB) for site in report["sites"]] == changes


@pytest.mark.parametrize(("before", "after", "key"), [(0, 1, "new"), (1, 0, "fixed"), (1, 1, "unchanged")])
def test_only_a_new_finding_fails(allotrace, tmp_path, before, after, key):
    stories = program(1, double_free=before), program(2, double_free=after, first_line=40, folder="/ci/2")
    status, report = diff(allotrace, tmp_path, *stories)
    assert status == (key == "new")
    assert [name for name in ("new", "fixed", "unchanged") if report[name]] == [key]
    assert f"findings: {len(report['new'])} new, {len(report['fixed'])} fixed" in allotrace("diff", "a", "b").stdout


@pytest.mark.parametrize(("limit", "status"), [("10%", 0), ("9.9%", 1), ("10MiB", 0), ("0", 1)])
def test_the_threshold(allotrace, tmp_path, limit, status):
    assert diff(allotrace, tmp_path, program(100), program(110), "--max-growth", limit)[0] == status


def test_a_threshold_that_makes_no_sense(allotrace):
    done = allotrace("diff", "a", "b", "--max-growth", "lots")
    assert (done.returncode, "such as 5%" in done.stderr) == (2, True)


def test_diff_adds_up_the_sites_of_processes_that_share_a_card(allotrace, tmp_path):
    for folder, sizes in (("a", (50, 10)), ("b", (50, 30))):
        stories = [worker(number, "shared", ended=2 * 10**18) for number in range(2)]
        for story, size in zip(stories, sizes, strict=True):
            story.malloc(size * MIB, **at(3))
        save(tmp_path / folder, *stories)
    report = json.loads(allotrace("diff", "a", "b", "--json").stdout)
    assert report["sites"] == [{"name": "job.py:3 in main", **report["peak_live_bytes"]}]
    assert report["peak_live_bytes"] == {"before": 60 * MIB, "after": 80 * MIB}


@pytest.mark.parametrize("columns", ["20", "200"])
def test_a_table_keeps_its_cells_whole_and_aligned_at_any_width(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    long = "word " * 400 + "end"
    lines = table([["[bold]a:smile:", "1", "", long], ["漢字\n", "100", "", ""], ["", "", "", ""]], "<><<")
    assert [line.plain for line in lines] == [f"  [bold]a:smile:    1    {long}", "  漢字\\n          100", ""]
