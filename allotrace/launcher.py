"""Runs a command under the recorder, and writes its traces however it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from allotrace.errors import UserError
from allotrace.record.run import Run, other_injected_tool
from allotrace.trace.finish import finish_run


def record_command(command: list[str], output: Path, mode: str) -> int:
    """Returns the command's exit status; 128 plus the signal if one killed it, as a shell does."""
    target = (output / "trace.arrow" if output.is_dir() else output).absolute()
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise UserError(f"cannot write {output}: the folder {target.parent} does not exist or is not writable.")
    if tool := other_injected_tool():
        raise UserError(f"{tool} is already attached through CUDA_INJECTION64_PATH. Run one tool at a time.")
    run = Run.new(-os.getpid(), str(target))
    try:
        child = subprocess.Popen(command, env={**os.environ, **run.environment(mode)}, close_fds=False)
    except OSError as error:
        raise UserError(f"cannot run {command[0]}: {error.strerror}") from error
    with _passing_signals_to(child):
        status = child.wait()
    if not finish_run(run.name, Path(run.target), promote_only_process=True):
        print(f"allotrace: no trace was written; {command[0]} made no CUDA call that we could record.", file=sys.stderr)
    return status if status >= 0 else 128 - status


@contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """We outlive the child to write its trace. A terminal sends Ctrl-C to both of us, so that is not passed on."""
    before = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGQUIT)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        before[number] = signal.signal(number, lambda received, _: child.send_signal(received))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
