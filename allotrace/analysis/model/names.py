"""A column of texts, and names with their numbers folded."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allotrace.compat import Self
from allotrace.trace.events import Rows


@dataclass(frozen=True)
class Names:
    """Entry `k` is `texts[codes[k]]`. Code 0 is the empty text, and no text is there twice."""

    codes: NDArray[np.int32]
    texts: list[str]

    @classmethod
    def of(cls, codes: Rows, texts: Iterable[str]) -> Self:
        """From texts in any order, with repeats."""
        numbers = {"": 0}
        renumbered = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)
        return cls(renumbered[codes], list(numbers))

    def __getitem__(self, index: int | np.integer) -> str:
        return self.texts[int(self.codes[index])]

    def take(self, indexes: Rows) -> Self:
        return type(self)(self.codes[indexes], self.texts)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return self.of(self.codes, map(rename, self.texts))


def fold_layers(name: str) -> str:
    """`model.layers.3.mlp` and `losses[7]` become `model.layers.*.mlp` and `losses[*]`."""
    return re.sub(r"(?<=\.)\d+(?=\.|\[|$)|(?<=\[)\d+(?=\])", "*", name)
