"""Takes a trace of a program that goes on running."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Final

from allotrace.errors import UserError, system_reason
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.piece import naming_damage
from allotrace.trace.journal.recovery import JournalFile, copy_journal, journals_in

ANSWER_SECONDS: Final = 15.0


def running_journal(where: str) -> Path:
    """`where` is a journal, the trace that it will become, its folder, or its process's id."""
    path = Path(where)
    if where.isascii() and where.isdigit() and not os.path.lexists(path):
        found, owner = dict(_open_in(int(where))), f"process {where}"
    else:
        files = journals_in(path if os.path.isdir(path) else path.parent)
        found, owner = {file.path: file for file in files if path in (file.path, file.trace, file.path.parent)}, where
    running = {path: file for path, file in found.items() if _has_writer(path)}
    if not running:
        raise UserError(
            f"{owner} has no recording that is under way and has used CUDA. Any command reads one that has ended."
        )
    if len(running) > 1:
        pids = ", ".join(map(str, sorted(file.pid for file in running.values())))
        raise UserError(f"{owner} has {len(running)} processes that are being recorded. Name one: {pids}.")
    return next(iter(running))


def _open_in(pid: int) -> Iterator[tuple[Path, JournalFile]]:
    """By paths that lead to them from here, even if they are in a container or have been removed."""
    try:
        links = list(Path(f"/proc/{pid}/fd").iterdir())
    except FileNotFoundError:
        raise UserError(f"there is no file or process {pid}.") from None
    except OSError as error:
        raise UserError(f"cannot look into process {pid}: {system_reason(error)}") from error
    seen = set()
    for link in links:
        with suppress(OSError):
            if (file := JournalFile.named(Path(os.readlink(link).removesuffix(" (deleted)")))) and file not in seen:
                seen.add(file)
                yield link, file


def _has_writer(path: Path) -> bool:
    with suppress(OSError), naming_damage(path):
        return OpenJournal(path).has_writer()
    return False


def ask_for_holders(path: Path) -> str:
    """Has the program walk its objects; see native/recorder/facts/listener.cpp. Returns why it did not, if so."""
    try:
        journal = OpenJournal(path, os.open(path, os.O_RDWR))
    except OSError as error:
        return f"asking needs permission to write to the journal ({system_reason(error)})"
    if not (header := journal.header()) or not header["answered"]:
        return "only a Python program that runs under a size cap, and has used a pool, can be asked"
    # A walk that is under way began before we asked, so it does not count.
    journal.write_header("asked", question := int(max(header["asked"], header["answered"])) + 1)
    deadline = time.monotonic() + ANSWER_SECONDS
    while journal.header()["answered"] < question:
        if time.monotonic() > deadline or not journal.has_writer():
            return "the program did not answer"
        time.sleep(0.02)
    return ""


def write_snapshot(path: Path, output: Path, notices: list[str]) -> None:
    copy_journal(path, output, describe=lambda meta: replace(meta, is_snapshot=True, notices=meta.notices + notices))
