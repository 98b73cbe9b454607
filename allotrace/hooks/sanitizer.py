"""Finds NVIDIA's Sanitizer API for kernels mode, and whether this machine lets it work."""

import ctypes
import os
import subprocess
import sys
from functools import cache

from allotrace.child_python import module_command
from allotrace.hooks import native
from allotrace.hooks.messages import say

LIBRARY, UNWATCHED = "ALLOTRACE_SANITIZER", "ALLOTRACE_UNWATCHED"
"""One of these tells the other processes of a run what its first has found."""
TRIAL_SECONDS = 60


@cache
def settings() -> dict[str, str]:
    """The library's path, or the notice of why kernels are not watched."""
    if known := {name: os.environ[name] for name in (LIBRARY, UNWATCHED) if os.environ.get(name)}:
        return known
    path = _installed_library()
    why = _refusal(path) if path else "libsanitizer-public.so is missing; install allotrace's cu13 extra"
    return {UNWATCHED: _said(why)} if why else {LIBRARY: path}


def ask_for_kernels() -> str:
    """Has the recorder watch kernels from its next subscription on. Returns the notice of why it will not, if so."""
    found = settings()
    if UNWATCHED in found:
        return found[UNWATCHED]
    if native.blocking_recorder().allotrace_ask_for_kernels(os.fsencode(found[LIBRARY])):
        return ""
    return _said("CUDA was started before the recording. Begin it earlier, or run under ALLOTRACE=kernels")


@cache
def _said(why: str) -> str:
    say(notice := f"kernels are not watched, and the rest is recorded as usual: {why}.")
    return notice


def _installed_library() -> str:
    folders = [
        os.path.join(entry, "nvidia", "cu13", part) for entry in sys.path for part in ("lib", "compute-sanitizer")
    ]
    folders += [os.path.join(root, "compute-sanitizer") for root in native.toolkit_roots()]
    paths = (os.path.abspath(os.path.join(folder, "libsanitizer-public.so")) for folder in folders)
    return next(filter(os.path.exists, paths), "")


def _refusal(path: str) -> str:
    environment = {name: value for name, value in os.environ.items() if "_INJECTION64_" not in name} | {
        "ALLOTRACE": "0"
    }
    try:
        trial = subprocess.run(
            module_command(__name__, path),
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TRIAL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"a trial of the Sanitizer API failed ({error})"
    if trial.returncode:
        return f"a trial of the Sanitizer API ended with status {trial.returncode}"
    return trial.stdout.removesuffix("\n").rpartition("\n")[2]


if __name__ == "__main__":
    answer = ctypes.create_string_buffer(1024)
    native.blocking_recorder().allotrace_try_kernels(os.fsencode(sys.argv[1]), answer, len(answer))
    print(f"\n{os.fsdecode(answer.value)}", flush=True)
    os._exit(0)  # the driver's own exit takes time, and proves nothing
