"""`allotrace doctor`: tries each thing that recording needs, in the way that a recording would use it."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

from allotrace.analysis.describe import result_name
from allotrace.child_python import script_command
from allotrace.compat import StrEnum
from allotrace.doctor import probes
from allotrace.errors import TraceError
from allotrace.hooks.adaptors.registry import ADAPTORS, adaptor_for
from allotrace.hooks.environment import INJECTION, other_injected_tool
from allotrace.native import library_path
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Op

TIMEOUT_SECONDS: Final = 120
OLDEST_CUDA: Final = 12010
REINSTALL: Final = "pip install --force-reinstall allotrace"
_LIBRARIES: Final = {name: adaptor_for(name).TITLE for name in ADAPTORS if hasattr(adaptor_for(name), "allocate")}
_EXTRAS: Final = (
    ("GPU replay", "cu13", ("cuda.bindings", "rmm"), "replay runs on the allocators' models"),
    ("viewer", "viewer", ("PySide6", "PySide6.QtWidgets", "pyqtgraph"), "`view` needs it"),
    ("Dask", "dask", ("distributed",), "`allotrace.dask` and --scheduler need it"),
)


class State(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # an optional part is not installed
    WARNING = "warning"  # recording works, and sees less
    PROBLEM = "problem"  # recording does not work


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    found: str
    cure: str = ""


def run_checks() -> list[Check]:
    checks = [_installation(), _hook(), driver := _driver(), cupti := _cupti(), _other_tool()]
    on_device = driver.state == State.OK
    with ThreadPoolExecutor() as threads:
        later = [threads.submit(_recording, "cuda", True)] if on_device and cupti.state == State.OK else []
        later += [threads.submit(_recording, library, on_device) for library in _LIBRARIES]
        later += [threads.submit(_extra, *extra) for extra in _EXTRAS]
    return checks + [future.result() for future in later]


def _run_probe(*arguments: str, record_to: Path | None = None) -> dict[str, Any]:
    env = {key: value for key, value in os.environ.items() if key not in ("ALLOTRACE_RUN", INJECTION)}
    env |= {"ALLOTRACE": "1", "ALLOTRACE_OUT": str(record_to)} if record_to else {"ALLOTRACE": "0"}
    command = script_command(probes.__file__, *arguments)
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"error": f"there was no answer in {TIMEOUT_SECONDS} s"}
    said = [line.removeprefix("allotrace: ") for line in done.stderr.splitlines() if line.startswith("allotrace: ")]
    for line in reversed(done.stdout.splitlines()):
        if line.startswith(('{"', "{}")) and not done.returncode:
            return dict(json.loads(line), notices=[notice for notice in said if not notice.startswith("wrote ")])
    return {"error": f"trying it ended the process with status {done.returncode}. {done.stderr.strip()[-200:]}".strip()}


def _installation() -> Check:
    from allotrace.version import __version__

    try:
        for name in ("engine", "recorder"):
            library_path(name)
    except ImportError as error:
        return Check("allotrace", State.PROBLEM, str(error), REINSTALL)
    return Check("allotrace", State.OK, f"{__version__}, for Python {sys.version.split()[0]} at {sys.executable}")


def _hook() -> Check:
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        answer = _run_probe("hook", record_to=Path(folder, "trace.arrow"))
    if answer.get("ran") and not answer["notices"]:
        return Check("start-up hook", State.OK, "ALLOTRACE=1 starts the recorder in this Python")
    why = answer.get("error") or " ".join(answer["notices"]) or f"{sysconfig.get_path('platlib')} has no allotrace.pth"
    cure = f"Install it into this Python itself, not through PYTHONPATH or --target: {REINSTALL}"
    return Check("start-up hook", State.PROBLEM, f"ALLOTRACE=1 does nothing: {why}", cure)


def _driver() -> Check:
    answer = _run_probe("driver")
    if "error" in answer:
        cure = "Install NVIDIA's driver, release 550 or later. Start a container with `--gpus all`."
        return Check("driver", State.PROBLEM, f"none can be used: {answer['error']}", cure)
    cuda = f"CUDA {answer['version'] // 1000}.{answer['version'] % 1000 // 10}"
    if answer["version"] < OLDEST_CUDA:
        return Check("driver", State.PROBLEM, f"it supports {cuda}, not 12.1", "Upgrade it to release 550 or later.")
    if not answer["devices"]:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        cure = "See what nvidia-smi says." if hidden is None else f"Unset CUDA_VISIBLE_DEVICES, which is {hidden!r}."
        return Check(
            "driver", State.PROBLEM, f"{cuda}, but it starts with {result_name(answer['result'] or 100)}", cure
        )
    cards = ", ".join(f"{count} x {name}" for name, count in Counter(answer["devices"]).items())
    return Check("driver", State.OK, f"{cuda}; {cards}")


def _cupti() -> Check:
    if "error" in (answer := _run_probe("cupti")):
        cure = "Install the cu13 or cu12 extra, for the CUDA that the program uses, or set ALLOTRACE_CUPTI."
        return Check("CUPTI", State.PROBLEM, f"without it, only pools are recorded: {answer['error']}", cure)
    return Check("CUPTI", State.OK, answer["path"])


def _other_tool() -> Check:
    if tool := other_injected_tool():
        cure = f"Unset {INJECTION}, or run outside that tool."
        return Check("other tools", State.WARNING, f"{tool} is attached to CUDA, so races cannot be checked", cure)
    return Check("other tools", State.OK, "no other profiler is attached to CUDA")


def _recording(library: str, on_device: bool) -> Check:
    """Records one allocation, and looks for it in the trace."""
    name = f"{_LIBRARIES[library]} adaptor" if library in _LIBRARIES else "test recording"
    bad = State.WARNING if library in _LIBRARIES else State.PROBLEM
    if library in _LIBRARIES and not find_spec(library):
        return Check(name, State.ABSENT, f"{_LIBRARIES[library]} is not installed")
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        answer = _run_probe("allocate", library, "1" if on_device else "", record_to=Path(folder, "trace.arrow"))
        seen = on_device and _holds_the_block(Path(folder), library)
    if "error" in answer:
        return Check(name, bad, f"{library} itself fails: {answer['error']}", "Mend that, and run doctor again.")
    version = f"{library} {answer['version']}: " if "version" in answer else ""
    if answer.get("cpu_only"):
        return Check(name, State.ABSENT, f"{version}this build has no CUDA")
    if answer["notices"]:
        cure = f"Upgrade allotrace, or use a release of {library} that it knows." if version else ""
        return Check(name, State.WARNING if seen else bad, version + " ".join(answer["notices"]), cure)
    if not on_device:
        return Check(name, State.OK, f"{version}attaches, but there is no GPU to try it on")
    if seen:
        return Check(name, State.OK, f"{version}a block was allocated and is in the trace")
    if library == "torch" and "cudaMallocAsync" in "".join(v for k, v in os.environ.items() if "ALLOC_CONF" in k):
        return Check(name, State.OK, f"{version}not needed with the cudaMallocAsync backend")
    return Check(name, bad, f"{version}a block was allocated, and is not in the trace", "Mend what is listed above.")


def _holds_the_block(folder: Path, library: str) -> bool:
    try:
        trace = load_trace(folder)
    except TraceError:
        return False
    rows = trace.events.where(Op.ALLOC)
    pools = trace.events.pool[rows[trace.events.size[rows] == probes.PROBE_BYTES]]
    return any(trace.meta.pools[pool].library == library for pool in pools.tolist())


def _extra(name: str, extra: str, modules: tuple[str, ...], without: str) -> Check:
    if "error" not in (answer := _run_probe("load", *modules)):
        return Check(name, State.OK, f"{modules[0]} {answer['version']}".strip())
    cure = f"pip install 'allotrace[{extra}]'"
    if "shared object" in answer["error"]:
        cure = "Install the system package that has this library."
    return Check(name, State.ABSENT, f"{answer['error']}; {without}", cure)
