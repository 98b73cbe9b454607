"""Starts recording when the interpreter starts under ALLOTRACE, and has the trace written when it exits."""

import atexit
import os
import sys
import time

from allotrace.child_python import module_command
from allotrace.hooks.messages import current_folder, say, shell_path

_OFF = ("", "0", "off", "no", "false")
_started = False


def start() -> None:
    """Called by allotrace.pth, twice in some virtual environments."""
    global _started
    mode = os.environ.get("ALLOTRACE", "0")
    if _started or mode.lower() in _OFF:
        return
    _started = True
    try:
        _start(mode)
    except Exception as error:
        say(f"cannot start: {str(error).rstrip('.')}. The program goes on, unrecorded.")


def _start(mode: str) -> None:
    from allotrace.hooks import native
    from allotrace.hooks.adaptors import registry
    from allotrace.hooks.environment import MODES, Run, other_injected_tool

    if mode not in MODES:
        raise ValueError(f"ALLOTRACE is {mode!r}, and must be one of 0, {', '.join(MODES)}")
    run = Run.inherited() or Run.new(os.getpid(), os.environ.get("ALLOTRACE_OUT") or "trace.arrow")
    if os.path.isdir(run.target):
        run.target = os.path.join(run.target, "trace.arrow")
    if os.path.exists(run.target) and not os.path.isfile(run.target):
        raise ValueError(f"{run.target} is not a regular file")
    other_tool = other_injected_tool()
    os.environ.update(run.environment(mode))  # the recorder reads its size cap there as it starts
    native.note("run", run.name)
    native.start(run.target, is_main=run.is_main_process(), late=False, with_cupti=mode != "pools")
    if mode == "deep" and not other_tool:
        native.recorder().allotrace_enable_deep()
    if mode == "kernels" and not other_tool:
        from allotrace.hooks import sanitizer

        if why := sanitizer.ask_for_kernels():
            native.note("notice", why)
    if other_tool and mode != "pools":
        native.notice(f"{other_tool} is attached to CUDA. Recording the pools alone, so races cannot be checked.")
    registry.attach_all()

    began = time.time()
    # The program may change folder, and the user's shell does not. A child cannot tell where that shell is.
    shell_folder = current_folder() if run.started_here() else ""

    def finish() -> None:
        registry.note_versions()
        registry.gather_last_facts()
        journal = native.stop(at_exit=True)
        if not run.has_launcher and (journal or (run.started_here() and _others_wrote(run.target, began))):
            _write_trace(run.name, run.target, "" if run.started_here() else journal, shell_folder)

    # The first to be registered is the last to run.
    atexit.register(finish)
    os.register_at_fork(after_in_child=lambda: _finish_with_multiprocessing(finish))


def _finish_with_multiprocessing(finish: object) -> None:
    """A forked multiprocessing child leaves through os._exit, after running only that package's finalizers."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(finish, lambda _: util.Finalize(None, finish, exitpriority=-1000))


def _others_wrote(target: str, began: float) -> bool:
    folder, name = os.path.split(target)
    stem = os.path.splitext(name)[0] + "."
    try:
        with os.scandir(folder) as entries:
            return any(entry.name.startswith(stem) and entry.stat().st_mtime >= began - 1 for entry in entries)
    except OSError:
        return False


def _write_trace(run: str, target: str, only_journal: str, shell_folder: str) -> None:
    """In another process: this one need not have room for pyarrow, and may hold a different version of it."""
    command = module_command("allotrace.recording.finalize", run, target, only_journal, shell_folder)
    environment = {**os.environ, "ALLOTRACE": "0", "OPENBLAS_NUM_THREADS": "1"}
    try:
        os.waitpid(os.posix_spawn(sys.executable, command, environment), 0)
    except ChildProcessError:
        pass  # the program ignores SIGCHLD, so the child is reaped for us
    except (OSError, KeyboardInterrupt) as error:
        shown = shell_path(target, shell_folder)
        say(f"the trace was not written ({str(error) or 'interrupted'}). `allotrace check {shown}` will recover it.")
