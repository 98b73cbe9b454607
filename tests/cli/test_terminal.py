"""`doctor`, progress bars, colour and shell completion."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from workers import fail, save, worker

DRIVER = """
#include <string.h>
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(int flags) { return RESULT; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strncpy(name, "Fake card", size); return 0; }
"""
SLOW = """
import time
from allotrace.cli._progress import progress_bar
with progress_bar("Reading [bold]x") as progress:
    progress(0.5)
    time.sleep({})
"""


def on_a_terminal(*arguments, **env):
    ours, theirs = pty.openpty()
    env = {key: value for key, value in os.environ.items() if "COLOR" not in key} | {"TERM": "xterm", **env}
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                output += piece
    os.close(ours)
    return output.decode()


def test_a_bar_shows_on_a_terminal_for_long_work_alone():
    shown = on_a_terminal("-c", SLOW.format(1.5))
    assert "Reading [bold]x" in shown and "50%" in shown
    assert on_a_terminal("-c", SLOW.format(0)) == ""
    piped = subprocess.run(
        [sys.executable, "-c", SLOW.format(1)], capture_output=True, env=os.environ | {"FORCE_COLOR": "1"}
    )
    assert (piped.returncode, piped.stdout + piped.stderr) == (0, b"")


def test_no_color(tmp_path):
    fail(story := worker(0), 1 << 40, 0)
    command, colour = ("-m", "allotrace", "check", save(tmp_path, story)), re.compile(r"\x1b\[(\d+;)*3\d")
    assert colour.search(on_a_terminal(*command))
    assert "out-of-memory" in (plain := on_a_terminal(*command, NO_COLOR="1")) and not colour.search(plain)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("do", "doctor"),
        ("check --sa", "--sarif"),
        ("export x --format pe", "perfetto"),
        ("check x --fail-on w", "warning"),
    ],
)
def test_completion(allotrace, typed, offered):
    words = {"COMP_WORDS": f"allotrace {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert allotrace(_ALLOTRACE_COMPLETE="complete_bash", **words).stdout.split() == [offered]


def doctor(allotrace, tmp_path, version, result, **env):
    flags = [f"-DVERSION={version}", f"-DRESULT={result}", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", "-xc", "-", *flags], input=DRIVER, text=True, check=True)
    done = allotrace("doctor", "--json", LD_LIBRARY_PATH=str(tmp_path), PYTHONPATH=str(tmp_path), **env)
    report = json.loads(done.stdout)
    assert (done.returncode, report["can_record"]) == (1, False)
    return {check["name"]: (check["state"], check["found"] + check["cure"]) for check in report["checks"]}


def test_doctor_names_an_old_driver_an_unknown_pytorch_and_another_profiler(allotrace, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.13.0'\nclass version:\n    cuda = '11.7'")
    (tmp_path / "cupy.py").write_text("import os\nos.abort()")
    checks = doctor(allotrace, tmp_path, 11080, 0, CUDA_INJECTION64_PATH="/opt/profiler.so")
    assert checks["start-up hook"][0] == "ok"
    for name, state, words in [
        ("driver", "problem", "CUDA 11.8, not 12.1"),
        ("PyTorch adaptor", "warning", "use a release of torch that it knows"),
        ("CuPy adaptor", "warning", "status -6"),
        ("other tools", "warning", "/opt/profiler.so"),
    ]:
        assert checks[name][0] == state and words in checks[name][1]


def test_doctor_notices_hidden_devices(allotrace, tmp_path):
    assert "Unset CUDA_VISIBLE_DEVICES" in doctor(allotrace, tmp_path, 13000, 100, CUDA_VISIBLE_DEVICES="")["driver"][1]


def test_doctor_is_not_content_with_a_driver_that_merely_loads(allotrace, tmp_path):
    checks = doctor(allotrace, tmp_path, 13000, 0)
    assert (checks["driver"], checks["test recording"][0]) == (("ok", "CUDA 13.0; 2 x Fake card"), "problem")


@pytest.mark.gpu
def test_doctor_on_a_gpu(allotrace):
    done = allotrace("doctor")
    assert done.returncode == 0 and "warning" not in done.stdout, done.stdout
