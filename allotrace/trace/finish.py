"""The last step of a run: write its traces, and say in one line where they are."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace.reader import read_meta
from allotrace.trace.recovery import JournalFile, journals_in, recover


def _say(message: str) -> None:
    with suppress(OSError):
        print(f"allotrace: {message}", file=sys.stderr, flush=True)


def _shown(path: Path) -> str:
    with suppress(OSError):
        path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.quote(str(path))


def _recover(file: JournalFile, as_main: bool = False) -> None:
    try:
        recover(file, as_main)
    except TraceError as error:
        _say(str(error))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        _say(f"cannot write {_shown(file.trace)}: {cause}. Its events are kept in {_shown(file.path)}.")


def traces_of(run: str, target: Path) -> list[Path]:
    found = []
    for name in sorted(os.listdir(target.parent)):
        if name == target.name or (name.startswith(f"{target.stem}.") and name.endswith(target.suffix)):
            with suppress(TraceError):
                found += [target.parent / name] * (read_meta(target.parent / name).launch == run.rpartition("-")[2])
    return found


def finish_run(run: str, target: Path, promote_only_process: bool = False) -> list[Path]:
    """With `promote_only_process`, a run in which one process used CUDA writes `target`, whichever process that was."""
    files = [file for file in journals_in(target.parent) if file.target == target]
    for file in files:
        _recover(file, promote_only_process and len(files) == 1)
    traces = traces_of(run, target) if target.parent.is_dir() else []
    if traces and (meta := read_meta(traces[0])).run != meta.launch:
        what = _shown(traces[0]) if len(traces) == 1 else f"{len(traces)} traces"
        _say(f"wrote {what}, part of a job. Next: allotrace check {_shown(target.parent)}")
    elif len(traces) == 1:
        state = "" if read_meta(traces[0]).complete else " (incomplete)"
        _say(f"wrote {_shown(traces[0])}{state}. Next: allotrace check {_shown(traces[0])}")
    elif traces:
        pattern = f"{_shown(target.with_suffix(''))}*{target.suffix}"
        _say(f"wrote {len(traces)} traces, {pattern}. Next: allotrace check {_shown(target.parent)}")
    return traces


def main(run: str, target: str, only: str) -> None:
    """A run's other processes each give their own journal as `only`, and leave the talking to the main one."""
    if not only:
        finish_run(run, Path(target))
    elif file := JournalFile.named(Path(only)):
        _recover(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
