"""What the other tests rely on: that a forked command is as good as a new one, and the choice of affected tests."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
from paths import ROOT, TESTS

AFFECTED = runpy.run_path(str(TESTS / "affected.py"))
PROBE = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["WORD"], "HOME" in os.environ, "allotrace.cli" in sys.modules)
print(sys.stdout.seekable(), sys.stdout.encoding, repr(sys.stdin.read()), "é" * 100_000, flush=True)
os.write(2, b"x" * 100_000)
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("sys.exit('why')", 1), ("os.kill(os.getpid(), 9)", -9)]
)
def test_a_fork_of_the_warm_interpreter_behaves_as_a_new_one(warm_python, tmp_path, ending, status):
    (tmp_path / "probe.py").write_text(PROBE)
    env = {name: value for name, value in os.environ.items() if name != "HOME"} | {"WORD": ending}
    command = [sys.executable, "-m", "probe", ending]
    new = subprocess.run(command, cwd=tmp_path, env=env, input="", capture_output=True, text=True)
    fork = warm_python.run("probe", [ending], tmp_path, env)
    assert (fork.returncode, fork.stdout, fork.stderr) == (status, new.stdout, new.stderr)


def test_a_fork_that_hangs_is_ended_and_the_next_one_runs(warm_python, tmp_path):
    (tmp_path / "hang.py").write_text(f"import os, time; os.kill({os.getpid()}, {signal.SIGUSR1:d}); time.sleep(900)")
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            warm_python.run("hang", [], tmp_path, dict(os.environ))
    finally:
        signal.signal(signal.SIGUSR1, before)
    (tmp_path / "crash.py").write_text("1 / 0")
    done = warm_python.run("crash", [], tmp_path, dict(os.environ))
    assert done.returncode == 1 and "Traceback" in done.stderr


def test_a_setting_that_is_read_at_start_gets_a_new_interpreter(allotrace):
    assert "import time:" in allotrace("--version", PYTHONPROFILEIMPORTTIME="1").stderr


def test_a_change_selects_the_tests_that_reach_it():
    affected = AFFECTED["affected"]
    assert affected(["allotrace/trace/schema.py", "viewer/window.py"]) == ["tests"]
    assert affected(["tests/support/story.py"]) == affected(["CMakeLists.txt"]) == ["tests"]
    assert set(affected(["tests/test_tooling.py", "tests/test_gone.py"])) - {*affected([])} == {"tests/test_tooling.py"}
    for_viewer = affected(["viewer/window.py", "tests/viewer/test_window.py"])
    assert "tests/viewer" in for_viewer and not {"tests/hooks", "tests/viewer/test_window.py"} & {*for_viewer}


def test_the_table_of_affected_tests_names_what_exists():
    table = AFFECTED["TESTS_OF"]
    paths = [ROOT / part for part in table] + [TESTS / name for names in table.values() for name in names]
    assert [path for path in paths if not path.exists()] == []
