"""Looks for a GPU from a child process, so that this one can still fork and holds no context.

Run as a script, this file is that child. It uses nothing but the standard library, to start quickly.
"""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from allotrace.replay.spec import Spec

_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Card:
    name: str
    free_bytes: int
    total_bytes: int


def find_card() -> Card | str:
    """The first visible GPU, or why there is none."""
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            env={**os.environ, "ALLOTRACE": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
        )
        answer = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return "the CUDA driver does not answer"
    return answer if isinstance(answer, str) else Card(*answer)


def missing_library(spec: "Spec") -> str:
    """What must be installed to run this allocator for real; empty when nothing."""
    library = spec.pool.library
    if not (find_spec("cuda") and find_spec("cuda.bindings")) or (library == "rmm" and not find_spec("rmm")):
        return "the cu13 extra (RMM and cuda-python) is not installed"
    return "" if find_spec(library) else f"{library} is not installed"


def _probe() -> str | tuple[str, int, int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this machine has no CUDA driver"
    if driver.cuInit(0):
        return "no GPU is visible"
    context, free, total, name = (
        ctypes.c_void_p(),
        ctypes.c_size_t(),
        ctypes.c_size_t(),
        ctypes.create_string_buffer(256),
    )
    if (
        driver.cuDeviceGetName(name, len(name), 0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        return "the GPU is busy or full"
    return name.value.decode(errors="replace"), free.value, total.value


if __name__ == "__main__":
    print(json.dumps(_probe()))
