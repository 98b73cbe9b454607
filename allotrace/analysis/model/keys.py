"""Two 32-bit columns as one, for sorting and searching."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pair_keys(first: NDArray[Any], second: NDArray[Any] | np.int32) -> NDArray[np.int64]:
    """They sort by `first`, and then by `second` with NONE last."""
    return first.astype(np.int64) << 32 | second.astype(np.int64) & 0xFFFF_FFFF
