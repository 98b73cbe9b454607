"""Turns native return addresses into functions, files and lines."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable

from allotrace.native.bridge import demangle
from allotrace.native.elf import Elf
from allotrace.trace.stacks import Frame, Stack

ADDR2LINE_SECONDS = 120

_INTERPRETER = re.compile(r"/(?:lib)?python[\d.]*[a-z]?(?:\.so[\d.]*)?$")
_LOCATION = re.compile(r"(.*):(\d+)(?: \(discriminator \d+\))?")


def resolve(module: str, offsets: Iterable[int]) -> dict[int, list[Frame]]:
    """The frames at each return address in a binary, innermost first: there are several where calls were inlined."""
    if _INTERPRETER.search(module):
        return {offset: [] for offset in offsets}  # the Python frames say it better
    # A return address belongs to the line after the call.
    calls = {offset: max(offset - 1, 0) for offset in offsets}
    try:
        elf = Elf(module) if os.path.isfile(module) else None
    except (OSError, ValueError):
        elf = None
    lines = _source_lines(module, calls.values()) if elf and elf.has_lines else {}
    frames = {}
    for offset, call in calls.items():
        function = demangle(elf.function_at(call)) if elf else ""
        frames[offset] = lines.get(call) or [Frame(module, 0, function or f"+{offset:#x}", module)]
    return frames


def without_launch_stubs(stack: Stack) -> Stack:
    """nvcc turns `fill<<<...>>>` into calls of a host function named `fill`, whose line is the kernel's definition."""
    stubs = [index for index, frame in enumerate(stack) if "__device_stub_" in frame.function]
    if not stubs:
        return stack
    rest = stack[stubs[-1] + 1 :]
    name = re.search(r"(\w+)[<(]", rest[0].function.replace("(anonymous namespace)", "") + "(") if rest else None
    return stack[: stubs[0]] + rest[bool(name and name[1] in stack[stubs[-1]].function) :]


def _source_lines(module: str, addresses: Iterable[int]) -> dict[int, list[Frame]]:
    if not (tool := shutil.which("addr2line") or shutil.which("llvm-addr2line")):
        return {}
    try:
        output = subprocess.run(
            [tool, "--addresses", "--functions", "--inlines", "--demangle", f"--exe={module}"],
            input="\n".join(map(hex, addresses)).encode(),
            capture_output=True,
            timeout=ADDR2LINE_SECONDS,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return {}
    found: dict[int, list[Frame]] = {}
    frames: list[Frame] = []
    lines = iter(output.splitlines())
    for line in lines:
        if re.fullmatch("0x[0-9a-f]+", line):
            frames = found[int(line, 16)] = []
        elif (location := _LOCATION.fullmatch(next(lines, ""))) and location[1] != "??" and int(location[2]):
            frames.append(Frame(os.path.normpath(location[1]), int(location[2]), line, module))
    return found
