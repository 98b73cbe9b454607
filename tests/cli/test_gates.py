"""What fails a CI job, beside a finding: growth in `diff`, and the budgets of `check` and pytest."""

import json
import os
import re
import sys
import threading

import pytest
from paths import TESTS
from workers import at, save, worker

from allotrace.multiprocess.peaks import Allowance, Estimate
from allotrace.multiprocess.saved_summary import parse_summary
from allotrace.units import GIB, MIB

LOG = TESTS / "data" / "rmm_training.dev0.csv"


def pooled(reserved, *sizes, first_line=3, number=0, direct=0):
    story = worker(number)
    pool = story.pool(size=reserved)
    for line, size in enumerate(sizes):
        story.take(pool + sum(sizes[:line]), size, **at(first_line + line))
    if direct:
        story.malloc(direct, **at(99))
    return story


@pytest.fixture
def result(allotrace):
    def run(*arguments):
        done = allotrace(*arguments, "--json", "-j1")
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.fixture
def baseline(result, tmp_path):
    """Saves a summary with only the keys that the first release printed."""

    def write(*stories, encoding="utf-8"):
        save(tmp_path / "old", *stories)
        keys = ("peak_live_bytes", "complete", "peak", "pools", "notices", "processes", "cards", "unreadable")
        summary = {key: value for key, value in result("summary", "old")[1].items() if key in keys}
        (tmp_path / "old.json").write_text(json.dumps(summary), encoding)
        return "old.json"

    return write


def test_reserved_growth_is_shown_and_fails_only_when_asked(allotrace, result, tmp_path):
    save(tmp_path / "a", pooled(324 * MIB, MIB)), save(tmp_path / "b", pooled(70 * GIB, MIB))
    status, report = result("diff", "a", "b", "--max-growth=0")
    assert (status, report["peak_reserved_bytes"]) == (0, {"before": 324 * MIB, "after": 70 * GIB})
    done = allotrace("diff", "a", "b", "--max-reserved-growth=5%")
    assert done.returncode == 1 and "Peak reserved: 324 MiB -> 70 GiB" in done.stdout


def test_a_gate_that_the_trace_cannot_answer_does_not_pass(result):
    status, report = result("diff", LOG, LOG, "--max-reserved-growth=5%")
    assert (status, report["exceeds_max_reserved_growth"], report["peak_reserved_bytes"]["after"]) == (2, None, None)
    status, report = result("check", LOG, "--fail-on=never", "--max-reserved=1TiB")
    assert (status, report["budgets"][0]["exceeded"]) == (2, None)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_summary_is_a_baseline_through_an_edit(result, baseline, tmp_path, processes):
    saved = baseline(*(pooled(GIB, 10 * MIB, 20 * MIB, number=n) for n in range(processes)), encoding="utf-16")
    save(tmp_path / "new", *(pooled(2 * GIB, 10 * MIB, 25 * MIB, first_line=8, number=n) for n in range(processes)))
    status, report = result("diff", saved, "new", "--max-growth=10%")
    assert (status, report["peak_live_bytes"]) == (1, {"before": 30 * MIB, "after": 35 * MIB})
    assert report["peak_reserved_bytes"] == {"before": GIB, "after": 2 * GIB}
    assert report["sites"] == [{"name": "job.py:9 in main", "before": 20 * MIB, "after": 25 * MIB}]


def test_sites_that_a_summary_leaves_out_are_not_news(result, baseline):
    status, report = result("diff", baseline(pooled(GIB, *(n * MIB for n in range(1, 31)))), "old", "--max-growth=0")
    assert (status, report["sites"]) == (0, [])


@pytest.mark.parametrize(("reserved", "is_exceeded"), [(100, False), (104, None), (111, True)])
def test_the_peaks_of_several_pools_only_bound_their_sum(tmp_path, reserved, is_exceeded):
    pools = [{"device": device, "peak_reserved_bytes": size} for device, size in ((0, 100), (0, 10), (None, 500))]
    before = parse_summary(json.dumps({"peak_live_bytes": 11, "pools": pools}), tmp_path).peaks.reserved
    assert Allowance("0").is_exceeded(before, Estimate.exactly(reserved)) is is_exceeded


def test_today_s_summary_has_the_joint_peak(allotrace, result, tmp_path):
    save(tmp_path / "run", pooled(100 * MIB, MIB, direct=10 * MIB))
    (tmp_path / "old.json").write_text(allotrace("summary", "run", "--json").stdout)
    status, report = result("diff", "old.json", "run", "--max-reserved-growth=0")
    assert (status, report["peak_reserved_bytes"]["before"]) == (0, 110 * MIB)


def with_double_frees(*lines):
    story = worker(0)
    for line in lines:
        story.free(block := story.malloc(**at(1)), **at(2))
        story.free(block, result=1, **at(line))
    return story


def test_a_summary_from_a_pipe_leaves_findings_uncompared(allotrace, baseline, tmp_path):
    summary = (tmp_path / baseline(with_double_frees(7))).read_text()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[summary], daemon=True).start()
    done = allotrace("diff", "pipe", "old")
    assert done.returncode == 0 and "not compared, since a summary holds none. The later run has 1 error" in done.stdout


def test_a_damaged_summary_names_the_key(allotrace, tmp_path):
    (tmp_path / "old.json").write_text('{"peak_live_bytes": "1 GiB"}')
    done = allotrace("diff", "old.json", LOG)
    assert done.returncode == 2 and "peak_live_bytes" in done.stderr


@pytest.mark.parametrize(
    ("option", "status", "words"),
    [
        ("--max-peak=30MiB", 0, "Peak live is 30 MiB, within the budget"),
        (f"--max-peak={30 * MIB - 1}", 1, "1 B over the budget of 30 MiB.\n  20 MiB from job.py:4 in main\n"),
        ("--max-reserved=1GB", 1, "Peak reserved is 1 GiB, which is 70.33 MiB over"),
    ],
)
def test_a_budget(allotrace, tmp_path, option, status, words):
    save(tmp_path / "run", pooled(GIB, 10 * MIB, 20 * MIB))
    done = allotrace("check", "run", option)
    assert done.returncode == status and words in done.stdout


def test_a_suppression_that_matches_nothing_is_named_and_fails_nothing(allotrace, tmp_path):
    save(tmp_path / "run", with_double_frees(7))
    rules = ("kind = 'invalid-free'", "stack = 'job.py'", "kind = 'leak'\nstack = 'gone.py'")
    (tmp_path / "known.toml").write_text("".join(f"[[suppress]]\n{rule}\n" for rule in rules))
    for command in (["check", "run"], ["diff", "run", "run"]):
        done = allotrace(*command, "--suppressions=known.toml", "--json")
        unused = "kind = 'leak', stack = 'gone.py' in known.toml"
        assert (done.returncode, json.loads(done.stdout)["unused_suppressions"]) == (0, [unused])
        assert "matches no finding" in done.stderr and unused in done.stderr


def test_github_s_fingerprint_survives_an_edit_and_keeps_two_bugs_apart(allotrace, tmp_path):
    def fingerprints(*lines):
        save(tmp_path / str(lines[0]), with_double_frees(*lines))
        results = json.loads(allotrace("check", lines[0], "--sarif").stdout)["runs"][0]["results"]
        return [result["partialFingerprints"]["primaryLocationLineHash"] for result in results]

    first, second = fingerprints(7, 9)
    assert first != second and fingerprints(29, 27) == [second, first]


def run_pytest(program, *options):
    program.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ("-p", "allotrace.pytest_plugin", "-p", "no:cacheprovider", "--allotrace-dir=kept", *options)
    return program.execute(sys.executable, "-m", "pytest", "-q", "app.py", "--allotrace", *options)


def test_pytest_can_fail_on_tensors_that_went_unchecked(program):
    (program.folder / "cupy.py").write_text("__version__ = '99'")
    program.prelude += "; cu.init(); import cupy"
    program.write("""
        def test_first(): cu.malloc(64)
        def test_second(): cu.malloc(64)
    """)
    done = run_pytest(program, "--allotrace-fail-on-unchecked")
    assert "2 failed" in done.stdout and "\nThe tensors of CuPy" in done.stdout, done.stdout


def test_pytest_limits_a_test_s_own_peak_and_sums_up(program):
    (program.folder / "cupy.py").write_text("__version__ = '99'")
    program.prelude += "; cu.init(); import cupy"
    program.write("""
        import pytest
        @pytest.fixture(scope="module")
        def model(): return cu.malloc(1 << 20)
        @pytest.mark.allotrace_max_peak("4KiB")
        def test_within(model):
            for _ in range(3): cu.call("cuMemFree_v2", cu.malloc(4096))
        @pytest.mark.allotrace_max_peak(4096)
        def test_over(): cu.malloc(4096), cu.malloc(512)
        @pytest.mark.allotrace_max_peak("plenty")
        def test_typo(): pass
        def test_overrun(): cu.call("cuMemsetD8_v2", cu.malloc(64), 0, 128)
    """)
    rules = "".join(f"[[tool.allotrace.suppress]]\nkind = '{kind}'\n" for kind in ("out-of-bounds", "data-race"))
    (program.folder / "pyproject.toml").write_text(rules)
    done = run_pytest(program)
    assert "1 failed, 2 passed, 1 error" in done.stdout, done.stdout
    assert "Peak live is 4.5 KiB, which is 512 B over" in done.stdout and "'plenty' is not a size" in done.stdout
    assert re.findall(r"matches no finding of these tests: kind = '(.*)'", done.stdout) == ["data-race"]
    assert "allotrace: 1 suppressed" in done.stdout and "The trace is" in done.stdout
    assert done.stdout.count("allotrace: The tensors of CuPy") == 1
