"""Runs a command under the recorder, and writes its traces however it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from allotrace.errors import UserError
from allotrace.hooks.environment import Run, other_injected_tool
from allotrace.hooks.messages import current_folder, say
from allotrace.recording.finalize import finish_run
from allotrace.recording.journal_keeper import JournalKeeper
from allotrace.trace.journal.recovery import check_output, journals_in


def record_command(command: list[str], output: Path, mode: str) -> int:
    """Returns the command's exit status; 128 plus the signal if one killed it, as a shell does."""
    target = (output / "trace.arrow" if output.is_dir() else output).absolute()
    check_output(target)
    if tool := other_injected_tool():
        raise UserError(f"{tool} is already attached through CUDA_INJECTION64_PATH. Run one tool at a time.")
    run = Run.new(-os.getpid(), str(target))
    shell_folder = current_folder()
    with _forwarding_signals() as children, JournalKeeper(run) as keeper:
        environment = {**os.environ, **run.environment(mode), **keeper.environment()}
        try:
            children.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            raise UserError(f"cannot run {command[0]}: {error.strerror}") from error
        status = children[0].wait()
    traces = finish_run(run.name, Path(run.target), shell_folder, promote_only_process=True)
    if not traces and not any(file.target == Path(run.target) for file in journals_in(target.parent)):
        why = "used CUDA, but its journal is lost" if keeper.saw_cuda else "made no CUDA call that we could record"
        say(f"no trace was written; {command[0]} {why}.")
    return status if status >= 0 else 128 - status


@contextmanager
def _forwarding_signals() -> Iterator[list[subprocess.Popen[bytes]]]:
    """We outlive the child to write its trace. A terminal sends Ctrl-C to both of us, so that is not passed on."""
    children: list[subprocess.Popen[bytes]] = []

    def receive(number: int, _: object) -> None:
        if not children:
            sys.exit(128 + number)
        if number not in (signal.SIGINT, signal.SIGQUIT):
            children[0].send_signal(number)

    # Schedulers warn a job with the user signals. One that is ignored, as under nohup, stays so for the child.
    numbers = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    before = {n: signal.signal(n, receive) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield children
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
