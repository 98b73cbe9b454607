"""Operations on arrays whose NumPy forms differ between its releases."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def append(first: ArrayLike, second: ArrayLike) -> NDArray[Any]:
    """Both in one flat array. A Python integer counts as an int64, so a sentinel or a row number always fits."""
    return np.concatenate((np.ravel(first), np.ravel(second)))
