"""The last step of a run: write its traces, and say in one line where they are."""

import gc
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.hooks.messages import say, shell_path
from allotrace.trace.arrow.reader import read_meta
from allotrace.trace.journal.reader import read_header
from allotrace.trace.journal.recovery import JournalFile, journals_in, recover, recover_stopped
from allotrace.trace.metadata import Meta


def _recover(file: JournalFile, shell_folder: str, as_main: bool = False, has_stopped: bool = True) -> None:
    try:
        (recover_stopped if has_stopped else recover)(file, as_main)
    except TraceError as error:
        say(str(error))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        trace, journal = shell_path(file.trace, shell_folder), shell_path(file.path, shell_folder)
        say(f"cannot write {trace}: {cause}. Its events are kept in {journal}.")


def _traces_of(run: str, target: Path) -> dict[Path, Meta]:
    found = {}
    names = [target.name]
    with suppress(OSError):
        names = sorted(os.listdir(target.parent))
    for name in names:
        is_alike = name.startswith(f"{target.stem}.") and name.endswith(target.suffix)
        if (name == target.name or is_alike) and os.path.isfile(target.parent / name):
            with suppress(TraceError):
                if (meta := read_meta(target.parent / name)).launch == run.rpartition("-")[2]:
                    found[target.parent / name] = meta
    return found


def finish_run(run: str, target: Path, shell_folder: str, promote_only_process: bool = False) -> list[Path]:
    """With `promote_only_process`, a run in which one process used CUDA writes `target`, whichever process that was."""
    metas = {file: read_header(file.path) for file in journals_in(target.parent) if file.target == target}
    own = [file for file, meta in metas.items() if meta.launch == run.rpartition("-")[2]]
    is_alone = promote_only_process and len(own) == 1 and not _traces_of(run, target)
    # The journals of earlier runs that were killed are recovered on the way.
    for file, meta in metas.items():
        _recover(file, shell_folder, is_alone and file in own, has_stopped=file in own and meta.complete)
    shown = partial(shell_path, shell_folder=shell_folder)
    traces = list(found := _traces_of(run, target))
    if traces and (meta := found[traces[0]]).run != meta.launch:
        what = shown(traces[0]) if len(traces) == 1 else f"{len(traces)} traces"
        say(f"wrote {what}, part of a job. Next: allotrace check {shown(target.parent)}")
    elif len(traces) == 1:
        state = "" if found[traces[0]].complete else " (incomplete)"
        say(f"wrote {shown(traces[0])}{state}. Next: allotrace check {shown(traces[0])}")
    elif traces:
        pattern = f"{shown(target.with_suffix(''))}*{target.suffix}"
        say(f"wrote {len(traces)} traces, {pattern}. Next: allotrace check {shown(target.parent)}")
    return traces


def main(run: str, target: str, only_journal: str, shell_folder: str) -> None:
    """A child process converts `only_journal`, its own, in silence. The main process converts and reports the rest."""
    if not only_journal:
        finish_run(run, Path(target), shell_folder)
    elif file := JournalFile.named(Path(only_journal)):
        _recover(file, shell_folder)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):  # the program has had the same Ctrl-C, and says what is left to do
        main(*sys.argv[1:])
    gc.freeze()  # the program waits for us, and Python's shutdown would search all that was imported for garbage
