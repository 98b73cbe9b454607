"""`allotrace check`, and the Python API beside it."""

import json

import pytest
from story import Story

import allotrace as api
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.stacks import Frame

LIBRARY = Frame("/env/lib/python3.12/site-packages/torch/optim/adam.py", 9, "step")


@pytest.fixture(autouse=True)
def trace(tmp_path):
    """One free-race, which is a warning."""
    story = Story()
    owner, side = story.stream(), story.stream()
    block = story.take(story.pool(), stream=owner)
    story.launch(side, block, kernel="evil\x1b[2J[bold]", frames=[LIBRARY])
    story.free(block)
    write_trace(story.trace(), tmp_path / "trace.arrow")
    return tmp_path / "trace.arrow"


def test_a_finding_reads_like_a_compiler_s_error(allotrace):
    done = allotrace("check", "trace.arrow")
    assert done.returncode == 1
    assert done.stdout.startswith("warning[free-race]: a 1 KiB block from RMM's pool resource is freed while the 2nd")
    for part in ("(1 frame in torch)", "test_check.py:22 in trace", "story.free(block)", "  fix: ", "\n1 warning\n"):
        assert part in done.stdout
    assert "adam.py" not in done.stdout
    assert "adam.py:9" in allotrace("check", "trace.arrow", "--all-frames").stdout


def test_text_from_a_trace_cannot_drive_the_terminal(allotrace):
    assert "evil\\x1b[2J[bold]" in allotrace("check", "trace.arrow").stdout


def test_json_keeps_the_contract(allotrace):
    (finding,) = json.loads(allotrace("check", "trace.arrow", "--json").stdout)["findings"]
    assert finding.keys() >= {"kind", "severity", "message", "fix", "count", "ops"}
    assert finding["ops"][0].keys() >= {"role", "event", "stream", "stack"}
    assert finding["ops"][0]["stack"][0] == {"file": LIBRARY.file, "line": 9, "function": "step"}


@pytest.mark.parametrize(("severity", "status"), [("error", 0), ("warning", 1), ("never", 0), ("loud", 2)])
def test_fail_on(allotrace, severity, status):
    assert allotrace("check", "trace.arrow", "--fail-on", severity).returncode == status


@pytest.mark.parametrize(
    ("rule", "hidden"),
    [
        ('kind = "free-race"', 1),
        ('kind = "*-race"\nstack = "torch/optim/*"\nreason = "theirs"', 1),
        ('stack = "test_check.py:22"', 1),
        ('stack = "step"', 1),
        ('kind = "leak"', 0),
        ('kind = "free-race"\nstack = "other.py"', 0),
    ],
)
def test_suppressions_in_pyproject(allotrace, tmp_path, rule, hidden):
    (tmp_path / "pyproject.toml").write_text(f"[[tool.allotrace.suppress]]\n{rule}\n")
    done = allotrace("check", "trace.arrow", "--json")
    assert (done.returncode, json.loads(done.stdout)["suppressed"]) == (1 - hidden, hidden)


def test_suppressions_in_a_file_are_counted(allotrace, tmp_path):
    (tmp_path / "known.toml").write_text('[[suppress]]\nkind = "free-race"\n')
    assert allotrace("check", "trace.arrow", "--suppressions", "known.toml").stdout == "no findings (1 suppressed)\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[suppress]]\nkind = 'free_race'", "no finding is of kind"),
        ("[[suppress]]", "has a `kind`"),
        ("x = ", "not valid TOML"),
        ("supress = []", "'supress'"),
    ],
)
def test_a_bad_suppression_names_the_cause(allotrace, tmp_path, text, cause):
    (tmp_path / "known.toml").write_text(text)
    done = allotrace("check", "trace.arrow", "--suppressions", "known.toml")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_a_missing_trace_is_one_line_and_status_2(allotrace):
    done = allotrace("check", "nothing.arrow", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "allotrace: cannot read nothing.arrow: No such file or directory\n"


def test_open_gives_tables_and_findings(trace):
    opened = api.open(trace)
    assert opened.events["op"].to_pylist()[-2:] == ["launch", "free"]
    assert opened.blocks.select(["size", "pool", "is_slab", "slab", "freed"]).to_pylist()[1] == {
        "size": 1024,
        "pool": "rmm pool",
        "is_slab": False,
        "slab": 0,
        "freed": len(opened.events) - 1,
    }
    assert [finding.kind for finding in opened.findings] == ["free-race"]
    assert opened.stack(opened.findings[0].ops[0].event)[0] == LIBRARY
    assert opened.report().endswith("1 warning")
