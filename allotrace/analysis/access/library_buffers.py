"""Tells a library's own buffers from those whose contents are the user's business."""

import re
from itertools import takewhile
from typing import Final

from allotrace.analysis.model.call_sites import is_cuda_itself, is_users, library_of, users_frames
from allotrace.analysis.model.libraries import LIBRARIES
from allotrace.analysis.model.opaque_blocks import VENDORS
from allotrace.trace.stacks import Frame, Stack

# These allocate and copy just what their caller asks for.
_DIRECT: Final = {
    *(name for name, library in LIBRARIES.items() if not library.chooses_its_copies),
    *("cupyx", "numba_cuda", "pycuda", "cffi", "_cffi_backend"),
}
_LEAVES_UNSET: Final = re.compile(r"empty|device_array|DeviceBuffer")


def is_librarys_own(allocation: Stack, copy: Stack) -> bool:
    """Whether a library chose to copy the block, or to leave it unset, and so knows which of its bytes matter."""
    allocating, copying = _library_frames(allocation), _library_frames(copy)
    if any(library_of(frame) not in _DIRECT for frame in (*allocating, *copying)):
        return True
    # One operator of a framework made the block and copied it, unless the line asked for unset memory by name.
    is_one_call = bool(allocating) and users_frames(allocation) == users_frames(copy)
    return is_one_call and not _LEAVES_UNSET.search(allocating[-1].function)


def _library_frames(stack: Stack) -> list[Frame]:
    """Those of installed libraries, between the call and the user's code."""
    inner = takewhile(lambda frame: not is_users(frame), stack)
    return [frame for frame in inner if not is_cuda_itself(frame) and (frame.package or VENDORS.search(frame.module))]
