"""Tells the user's own frames from those of libraries."""

import re
from functools import cached_property, lru_cache
from pathlib import PurePosixPath
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.ids import SiteId, StackId
from allotrace.trace.stacks import Frame, Stack, Stacks

OLDER_SITE: Final = -2
"""In place of a site: the block was there when the trace began, and came with no stack."""
NO_STACK: Final = "(no stack)"
OLDER: Final = "(older than the trace)"

_NOT_THE_USERS = re.compile(
    r"/(?:site|dist)-packages/|/lib(?:64)?/python\d|^<frozen |^/usr/include/|^(?:/usr)?/lib(?:64)?/"
    r"|^\.\.?/(?:sysdeps|csu|nptl)/"
    r"|/cuda[^/]*/(?:bin|targets|include)/|/include/(?:rmm|cudf|raft|rapids|thrust|cub|cuda|c\+\+)/"
    r"|/tmpxft_|\.cudafe1\.|/torchinductor_|^<eval_with_key>"
    r"|/libstdc\+\+-v3/|/libgcc/|/libgomp/|/glibc[^/]*/|^(?:\.\.?/)*(?:misc|stdlib|elf)/[^/]*\.[cS]$"
    r"|(?i:^[a-z]:/(?:.*/)?(?:python[\d.]*|\w*conda\w*|envs/[^/]+)/lib/)"
    r"|/bin/[^/.]+$|/Scripts/[^/]+\.exe/"  # the script that pip writes to start an installed program
)
_FRAMEWORK = re.compile(
    r"torch(?:vision|audio)?|functorch|triton|cupy\w*|numba\w*|jax(?:lib)?|flax|numpy|pandas|rmm|(?:pylib)?cudf|cuml"
    r"|cugraph|dask\w*|distributed|tornado|cuda|nvidia|nvtx|transformers|diffusers|timm|peft|accelerate|deepspeed"
    r"|(?:pytorch_)?lightning\w*|einops|tqdm|allotrace|IPython|ipykernel|_?pytest|pluggy|typing_extensions"
)
"""Any other installed package may be the program itself."""
_GENERATED = re.compile(r"^_start$|^__libc_start|^start_thread$|^(?:__)?clone3?$|^execute_native_thread_routine")
_PLUMBING = re.compile(r"^(?:\+0x|(?:__)?cuda[A-Z]|std::|c10::|rmm::|at::(?:detail|_ops|empty|native::empty|\(anon))")
_CUDA_ITSELF = re.compile(r"^(?:__)?cuda[A-Z]\w*|^libcudart_static_|^__cudart\d|^cudaError cuda[A-Z]")


def posix(path: str) -> str:
    """A snapshot may come from Windows."""
    return path.replace("\\", "/")


@lru_cache(1 << 16, typed=True)  # a frame that knows its package equals one that does not
def is_users(frame: Frame) -> bool:
    """Source that the user wrote. Native code counts only when its line is known."""
    if frame.package:
        return False
    if frame.module and (frame.line <= 0 or _NOT_THE_USERS.search(frame.module) or _GENERATED.search(frame.function)):
        return False
    return not _NOT_THE_USERS.search(posix(frame.file))


@lru_cache(1 << 16, typed=True)
def is_own(frame: Frame) -> bool:
    """The user's source, or Python of an installed package that may be the program."""
    return is_users(frame) or bool(not frame.module and frame.package and not _FRAMEWORK.fullmatch(frame.package))


def is_cuda_itself(frame: Frame) -> bool:
    """The CUDA runtime, which may be linked into any binary."""
    return bool(frame.module) and ("/libcudart." in frame.module or bool(_CUDA_ITSELF.search(frame.function)))


def is_plumbing(frame: Frame) -> bool:
    return bool(_PLUMBING.search(frame.function))


def library_of(frame: Frame) -> str:
    """The package or shared library that a frame belongs to; empty for the user's own code."""
    if is_users(frame):
        return ""
    if "/libstdc++" in frame.file:
        return "stdc++"
    binary = PurePosixPath(frame.module).name.partition(".so")[0].removeprefix("lib")
    if package := frame.package:
        # NVIDIA's libraries all install under one name.
        return binary if package == "nvidia" and binary else package.removesuffix("_backends").removeprefix("lib")
    return binary or "python"


def users_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if is_users(frame))


def own_frames(stack: Stack) -> Stack:
    """The user's frames. Where there are none, those of a program that was installed."""
    return users_frames(stack) or tuple(filter(is_own, stack))


def describe(frame: Frame) -> str:
    """`train.py:12 in step`, or `step (libmodel.so)` where there is no line."""
    name = PurePosixPath(posix(frame.file)).name
    if frame.line > 0:
        return f"{name}:{frame.line} in {frame.function}"
    return f"{frame.function} ({name})" if frame.function else name


def without_signature(function: str) -> str:
    """A C++ function's name without its return type, template arguments and parameters."""
    text, depth = "", 0
    for piece in re.split(r"([<>(){}])", function.replace("(anonymous namespace)::", "")):
        depth += piece in ("<", "(", "{")
        text += piece if depth == 0 else ""
        depth -= depth > 0 and piece in (">", ")", "}")
    name = text.removeprefix("void ").strip()
    return name if len(name) <= 80 else name[:79] + "…"


def frame_name(frame: Frame) -> str:
    """What every report and view calls a frame. A C++ signature can run to hundreds of characters, so it is cut."""
    if frame.module and frame.function:
        name = without_signature(frame.function.removeprefix("torch::autograd::generated::"))
        frame = frame._replace(function=name or frame.function[:80])
    return describe(frame)


class Sites:
    """Where in the user's program each stack was taken. Arrays are indexed by the `stack` column, NONE included."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks

    def _innermost(self, wanted: list[bool]) -> NDArray[np.int32]:
        return self._stacks.innermost(np.array(wanted, bool))

    @cached_property
    def caller(self) -> NDArray[np.int32]:
        """The frame that called CUDA or the pool, as an index into `stacks.frames`; -1 for an empty stack."""
        return self._innermost([not is_cuda_itself(frame) for frame in self._stacks.frames])

    @cached_property
    def site(self) -> NDArray[np.int32]:
        """The user's innermost frame. Or else: an installed program's, any Python, an autograd node, the caller."""
        frames = self._stacks.frames
        found = self._innermost([is_users(frame) for frame in frames])
        for fallback in (
            self._innermost([is_own(frame) for frame in frames]),
            self._innermost([not frame.module for frame in frames]),
            self._innermost([frame.function.startswith("torch::autograd::generated::") for frame in frames]),
            self._innermost([bool(frame.module) and not is_plumbing(frame) for frame in frames]),
            self.caller,
        ):
            found = np.where(found >= 0, found, fallback)
        return found

    def frame(self, stack: StackId) -> Frame | None:
        site = int(self.site[stack])
        return self._stacks.frames[site] if site >= 0 else None

    def name(self, site: SiteId) -> str:
        """`site` is a value of `self.site`, or OLDER_SITE."""
        return frame_name(self._stacks.frames[site]) if site >= 0 else OLDER if site == OLDER_SITE else NO_STACK

    def library(self, stack: StackId) -> str:
        """The library that the user's code called into; empty when the user's code made the call itself."""
        library, frames = "", self._stacks[stack]
        own = own_frames(frames)[:1]
        for frame in frames:
            if frame in own:
                break
            if not is_cuda_itself(frame) and (name := library_of(frame)) not in ("python", "c", "stdc++", "ffi"):
                library = name
        return library

    def key(self, stack: StackId) -> Stack:
        """Equal for repeats of one call. It takes two frames, so that a shared helper does not merge its callers."""
        frames = self._stacks[stack]
        return own_frames(frames)[:2] or tuple(filter(None, [self.frame(stack)]))
