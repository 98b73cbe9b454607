"""Turns native return addresses into functions, files and lines."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

from allotrace.child_python import script_command
from allotrace.native.bridge import demangle
from allotrace.native.elf import Elf
from allotrace.trace.journal import dwarf_lookup
from allotrace.trace.stacks import Frame, Stack

LOOKUP_SECONDS = 120

_INTERPRETER = re.compile(r"/(?:lib)?python[\d.]*[a-z]?(?:\.so[\d.]*)?$")


def resolve(offsets: Mapping[str, Iterable[int]], notices: list[str]) -> dict[str, dict[int, list[Frame]]]:
    """The frames at each return address in each binary, innermost first: there are several where calls were inlined.

    A binary whose debug information cannot be read gets function names alone, and a sentence in `notices`.
    """
    frames: dict[str, dict[int, list[Frame]]] = {}
    with_lines: dict[str, list[int]] = {}
    for binary, returns in offsets.items():
        if _INTERPRETER.search(binary):
            frames[binary] = {offset: [] for offset in returns}  # the Python frames say it better
            continue
        elf = _open(binary)
        # A return address belongs to the line after the call.
        calls = {offset: max(offset - 1, 0) for offset in returns}
        frames[binary] = {
            offset: [Frame(binary, 0, (elf and demangle(elf.function_at(call))) or f"+{offset:#x}", binary)]
            for offset, call in calls.items()
        }
        if elf and elf.has_lines:
            with_lines[binary] = [max(call - elf.load_address, 0) for call in calls.values()]
    for binary, answer in zip(with_lines, _look_up_lines(with_lines), strict=True):
        if isinstance(answer, str):
            notices.append(f"the frames in {binary} have no source lines: {answer}")
            continue
        for offset, found in zip(frames[binary], answer, strict=True):
            inlined = [
                Frame(os.path.normpath(file), line, demangle(name), binary) for file, line, name in found if file
            ]
            frames[binary][offset] = inlined or frames[binary][offset]
    return frames


def _open(binary: str) -> Elf | None:
    with suppress(OSError, ValueError):
        return Elf(binary) if os.path.isfile(binary) else None
    return None


def without_launch_stubs(stack: Stack) -> Stack:
    """nvcc turns `fill<<<...>>>` into calls of a host function named `fill`, whose line is the kernel's definition."""
    stubs = [index for index, frame in enumerate(stack) if "__device_stub_" in frame.function]
    if not stubs:
        return stack
    rest = stack[stubs[-1] + 1 :]
    name = re.search(r"(\w+)[<(]", rest[0].function.replace("(anonymous namespace)", "") + "(") if rest else None
    return stack[: stubs[0]] + rest[bool(name and name[1] in stack[stubs[-1]].function) :]


def _look_up_lines(addresses: dict[str, list[int]]) -> list[str | list[list[tuple[str | None, int, str]]]]:
    """For each binary, what dwarf_lookup.py answers."""
    if not addresses:
        return []
    try:
        done = subprocess.run(
            script_command(dwarf_lookup.__file__),
            input=json.dumps(list(addresses.items())).encode(),
            env={**os.environ, "ALLOTRACE": "0"},
            capture_output=True,
            timeout=LOOKUP_SECONDS,
        )
        output, failure = done.stdout, f"reading them ended with status {done.returncode}."
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"reading them took over {LOOKUP_SECONDS} s."
    except OSError as error:
        output, failure = b"", f"cannot run {sys.executable} ({error.strerror})."
    # Other lines are not ours: a sitecustomize module may print.
    answers = [json.loads(line) for line in output.split(b"\n")[:-1] if line.startswith((b"[[", b'"'))]
    return answers + [failure] * (len(addresses) - len(answers))
