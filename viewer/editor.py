"""Opens a source file in the user's editor."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Final

from allotrace.errors import UserError, system_reason

_PLACES: Final = {
    **dict.fromkeys(("code", "code-insiders", "codium", "cursor"), "--goto {file}:{line}"),
    **dict.fromkeys(("subl", "zed", "hx"), "{file}:{line}"),
    **dict.fromkeys(("pycharm", "clion", "idea", "kate"), "--line {line} {file}"),
}
_USUAL_PLACE: Final = "+{line} {file}"


def default_editor() -> str:
    return os.environ.get("VISUAL") or os.environ.get("EDITOR") or ""


def editor_arguments(command: str, file: Path, line: int) -> list[str]:
    """`command` may say where `{file}` and `{line}` go. No shell sees it, since a trace chooses the file's name."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"the editor's command, {command!r}, cannot be read: {error}.") from None
    if not words:
        raise UserError("no editor is set. Choose one under File > Editor, or set VISUAL.")
    if "{file}" not in command:
        words += _PLACES.get(Path(words[0]).stem, _USUAL_PLACE).split()
    return [word.replace("{line}", str(line)).replace("{file}", str(file.absolute())) for word in words]


def open_in_editor(command: str, file: Path, line: int) -> None:
    """An editor for the terminal gets the one that the viewer was started from."""
    arguments = editor_arguments(command, file, line)
    try:
        subprocess.Popen(arguments)
    except OSError as error:
        raise UserError(f"cannot run {arguments[0]}: {system_reason(error)}") from error
