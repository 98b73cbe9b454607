"""The recorder's lines on stderr. terminal.py is not used, because it would import rich into the traced program."""

import os
import sys


def escape(text: str) -> str:
    """The text with its control characters spelled out, so that it stays one line and cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(message: str) -> None:
    """Print one line. A closed or broken stderr is not the program's problem, so nothing is raised."""
    line = f"allotrace: {escape(message)}\n"
    try:
        if sys.stderr and sys.stderr is sys.__stderr__:
            # Unbuffered: a line left in the buffer of a broken stderr would change the program's exit status.
            os.write(2, line.encode(sys.getfilesystemencoding(), "backslashreplace"))
        elif sys.stderr:
            sys.stderr.write(line)
    except (OSError, ValueError):
        pass


def shell_path(path: str | os.PathLike[str], shell_folder: str) -> str:
    """The path as one word that can be pasted into a shell in `shell_folder`; absolute if that is empty."""
    import shlex
    from pathlib import Path

    path = Path(path)
    text = str(path.relative_to(shell_folder) if shell_folder and path.is_relative_to(shell_folder) else path)
    if text.startswith("-"):
        text = f"./{text}"
    if text.isprintable():
        return shlex.quote(text)
    spelled = (
        char if char.isprintable() and char not in "'\\" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in text
    )
    return f"$'{''.join(spelled)}'"


def current_folder() -> str:
    """Empty if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""
