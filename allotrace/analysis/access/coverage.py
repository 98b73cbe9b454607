"""How much of a run kernels mode saw."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.footprints import Footprints
from allotrace.analysis.model.kernel_names import kernel_name
from allotrace.arrays import append
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace

SHOWN_KERNELS: Final = 5
UNSEEN: Final = (
    "Accesses through tensor maps (TMA), textures and surfaces cannot be seen, so silence proves nothing there."
)


@dataclass(frozen=True)
class KernelCount:
    name: str
    launches: int
    watched: int


@dataclass(frozen=True)
class Coverage:
    kernels: tuple[KernelCount, ...]  # the most launched first. A graph's kernel counts at each of the graph's launches

    @classmethod
    def of(cls, trace: Trace, seen: Footprints, capture: NDArray[np.int32]) -> "Coverage":
        events = trace.events
        rows, graphs = (events.where(op) for op in (Op.LAUNCH, Op.GRAPH_LAUNCH))
        rows, ran = rows[events.result[rows] <= 0], capture[graphs]
        runs = append(np.bincount(ran[ran != NONE], minlength=capture.max(initial=0) + 1), 1)
        launches = np.bincount(events.label[rows], runs[capture[rows]], len(trace.labels)).astype(int)
        watched = np.bincount(events.label[seen.watched_kernel], minlength=len(trace.labels))
        totals: dict[str, NDArray[Any]] = {}
        for label in np.flatnonzero(launches | watched).tolist():
            name = kernel_name(trace.labels[label]) or "(unnamed)"
            totals[name] = totals.get(name, 0) + np.array([max(launches[label], watched[label]), watched[label]])
        counts = (KernelCount(name, *total.tolist()) for name, total in totals.items())
        return cls(tuple(sorted(counts, key=lambda count: (-count.launches, count.name))))

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.kernels)

    @property
    def watched(self) -> int:
        return sum(kernel.watched for kernel in self.kernels)

    def sentences(self) -> list[str]:
        if not self.kernels:
            return []
        missed = [kernel.name for kernel in self.kernels if not kernel.watched]
        share = f"{self.watched:,} of {self.launches:,} launches ({self.watched * 100 // self.launches}%)"
        kernels = f"{len(self.kernels) - len(missed):,} of {len(self.kernels):,} kernels"
        text = f"Loads and stores were watched in {share}, and in {kernels}."
        if missed:
            more = f" and {len(missed) - SHOWN_KERNELS:,} more" if len(missed) > SHOWN_KERNELS else ""
            text += f" Never watched: {', '.join(missed[:SHOWN_KERNELS])}{more}."
        return [text, UNSEEN]

    def to_json(self) -> dict[str, Any]:
        kernels = [{"name": each.name, "launches": each.launches, "watched": each.watched} for each in self.kernels]
        return {"launches": self.launches, "watched": self.watched, "kernels": kernels, "unseen": UNSEEN}
