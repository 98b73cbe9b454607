"""Tells the demo by running the real commands, one after another."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from allotrace.errors import UserError
from allotrace.terminal import console
from allotrace.trace.journal.recovery import install_trace
from allotrace.trace.loading import load_trace

PROGRAM = Path(__file__).with_name("pipeline.py")
RECORDING = Path(__file__).with_name("pipeline.arrow")

_PROBE = "import rmm; from cuda.bindings import runtime; assert runtime.cudaGetDeviceCount()[1] > 0"


def tell(folder: Path) -> int:
    """Returns 0 if every step ran. The findings are the point, so they are no failure."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / PROGRAM.name).exists() or (folder / PROGRAM.name).read_bytes() == PROGRAM.read_bytes():
            shutil.copyfile(PROGRAM, folder / PROGRAM.name)
        else:
            raise UserError(f"{folder / PROGRAM.name} is not the demo's own. Move it, or give the demo another folder.")
    except OSError as error:
        raise UserError(f"cannot put the demo in {folder}: {error.strerror}") from error

    if subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode == 0:
        _heading("Record the program.", f"ALLOTRACE=1 python {PROGRAM.name}")
        env = {**os.environ, "ALLOTRACE": "1", "ALLOTRACE_OUT": "trace.arrow"}
        if subprocess.run([sys.executable, PROGRAM.name], cwd=folder, env=env).returncode:
            return 1
    else:
        card = _unpack_recording(folder)
        _heading(f"There is no GPU with RMM here, so this is a recording made on an {card} with:")
        console().print(f"$ ALLOTRACE=1 python {PROGRAM.name}", style="cyan")

    steps = {
        "Where did the memory go?": ["summary", "trace.arrow"],
        "The answer was right, by luck. The order of the calls proves a race:": ["check", "trace.arrow"],
        "What if it used a pool? A second bug appears:": ["replay", "trace.arrow", "--mr", "cuda", "--mr", "pool"],
    }
    for heading, arguments in steps.items():
        _heading(heading, shlex.join(["allotrace", *arguments]))
        if subprocess.run([sys.executable, "-P", "-m", "allotrace", *arguments], cwd=folder).returncode > 1:
            return 1
    _heading("See it on a timeline:", shlex.join(["allotrace", "view", str(folder / "trace.arrow")]))
    return 0


def _heading(text: str, command: str = "") -> None:
    console().print(f"\n{text}", style="bold")
    if command:
        console().print(f"$ {command}", style="cyan")
    sys.stdout.flush()


def _unpack_recording(folder: Path) -> str:
    """Its stacks are pointed at this copy of the program, so that findings can quote their lines."""
    trace, program = load_trace(RECORDING), str((folder / PROGRAM.name).absolute())
    frames = trace.stacks.frames
    frames[:] = [frame._replace(file=program) if Path(frame.file).name == PROGRAM.name else frame for frame in frames]
    install_trace(trace, folder / "trace.arrow")
    return trace.meta.devices[0].name
