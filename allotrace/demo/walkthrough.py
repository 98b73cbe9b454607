"""The demo: runs the real commands on the example, one after another."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from allotrace.child_python import module_command
from allotrace.errors import UserError
from allotrace.file_names import set_aside
from allotrace.output import IfExists, Output
from allotrace.terminal import console, print_notice
from allotrace.trace.arrow.writer import dump_trace
from allotrace.trace.loading import load_trace

PROGRAM = Path(__file__).with_name("pipeline.py")
RECORDING = Path(__file__).with_name("pipeline.arrow")

_PROBE = "import rmm; from cuda.bindings import runtime; assert runtime.cudaGetDeviceCount()[1] > 0"


def run_demo(folder: Path) -> int:
    """Returns 0 if every step ran, whatever it found, and otherwise the status of a command that could not run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (program := folder / PROGRAM.name).exists():
            Output(program).write(PROGRAM.read_bytes())
        elif not program.is_file() or program.read_bytes() != PROGRAM.read_bytes():
            raise UserError(f"{program} is not the demo's own. Move it, or give the demo another folder.")
    except OSError as error:
        raise UserError(f"cannot put the demo in {folder}: {error.strerror}") from error

    if subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode == 0:
        _heading("Record the program.", f"ALLOTRACE=1 python {PROGRAM.name}")
        env = {**os.environ, "ALLOTRACE": "1", "ALLOTRACE_OUT": "trace.arrow"}
        if status := subprocess.run([sys.executable, PROGRAM.name], cwd=folder, env=env).returncode:
            raise UserError(f"{program} failed with status {status}.")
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
        status = subprocess.run(module_command("allotrace", *arguments), cwd=folder).returncode
        if status not in (0, 1):
            return status if status > 0 else 128 - status
    _heading("See it on a timeline:", shlex.join(["allotrace", "view", str(folder / "trace.arrow")]))
    return 0


def _heading(text: str, command: str = "") -> None:
    console().print(f"\n{text}", style="bold")
    if command:
        console().print(f"$ {command}", style="cyan")
    sys.stdout.flush()


def _unpack_recording(folder: Path) -> str:
    """Returns the GPU's name. The stacks are pointed at this copy of the program, so findings can quote its lines."""
    trace, program = load_trace(RECORDING), str((folder / PROGRAM.name).absolute())
    frames = trace.stacks.frames
    frames[:] = [frame._replace(file=program) if Path(frame.file).name == PROGRAM.name else frame for frame in frames]
    path = folder / "trace.arrow"
    # The later steps read it back, so it must be a regular file. As with a real recording, any earlier one is kept.
    earlier = set_aside(path, path) if os.path.lexists(path) and not path.is_file() else None
    with (output := Output(path, [RECORDING], IfExists.SET_ASIDE)).open() as file:
        dump_trace(trace, file)
    if earlier := earlier or output.earlier:
        print_notice(f"the earlier {path} is now {earlier}")
    return trace.meta.devices[0].name
