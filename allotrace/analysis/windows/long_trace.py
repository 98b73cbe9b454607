"""Goes through a long trace's file. Its last window answers for the whole, as an ordinary `Analysis`."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.accesses import REACH_FACTS
from allotrace.analysis.access.happens_before import Hazard
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.hindsight import Hindsight
from allotrace.analysis.model.part import cut_part
from allotrace.analysis.windows.gather import gather_memory
from allotrace.analysis.windows.window import Carry, close_window, open_window
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.arrow.trace_file import TraceFile
from allotrace.trace.trace import Trace

WINDOW_EVENTS: Final = 1 << 19
"""A window is full with this many new events, or as many of their pointers."""
RETRY_EVENTS: Final = 1 << 12

Gather = Callable[[Analysis], None]
"""Is given each window. It adds to the window's running figures, and says what to keep."""


class LongTrace:
    first_event = 0

    def __init__(self, file: TraceFile, window_events: int | None = None, progress: Progress | None = None) -> None:
        self.file, self.hindsight = file, Hindsight()
        self._latest: deque[Carry] = deque(maxlen=3)  # a part is most often wanted just before a failure at the end
        self.window_events, self._progress = window_events or WINDOW_EVENTS, progress
        self._stops: set[int] = set()  # hindsight holds only for windows that end where those of its own pass did

    def windows(self, carry: Carry | None = None, save: Callable[[Carry], None] | None = None) -> Iterator[Analysis]:
        """From the start, or from a `carry` that an earlier call gave to `save`.

        Each window has its blocks, accounts, sites, tensors, steps, ranges and streams. Anything more must be gathered
        from every window.
        """
        pieces: list[Trace] = []
        done = carry.next_event if carry else 0
        for piece in self.file.pieces(done):
            pieces.append(piece)
            done, count = done + len(piece), len(self.file)  # a replay knows its length only at its end
            # Carried rows are worked on again, so a window takes at least as many new ones.
            size = max(sum(map(len, pieces)), sum(len(each.pointers) for each in pieces))
            is_full = size >= max(self.window_events, self._least(carry))
            if done == count or (done in self._stops if self._stops else is_full):
                window, pieces = open_window(carry, pieces, self.hindsight, count, is_last=done == count), []
                yield window
                if self._progress:
                    self._progress(done / count)
                if done < count:
                    carry = close_window(window)
                    if save:
                        save(carry)
                del window

    def pieces(self) -> Iterator[Trace]:
        return self.file.pieces()

    def _least(self, carry: Carry | None) -> int:
        return min(len(carry.trace), 8 * self.window_events) if carry and self.window_events >= 1 << 16 else 0

    def analyse(self, gather: Gather) -> Analysis:
        """The last window. It stays good for as long as the file is open.

        If later events change what earlier windows assumed, the trace is read again with that knowledge.
        """
        wasted, count = 0, len(self.file)
        while True:
            stops = set()
            for window in self.windows(save=self._remember):
                gather(window)
                _, done = window.blocks, window.trace.number(len(window.events) - 1) + 1
                stops.add(done)
                # A program shows most such things as it warms up, when starting again costs little.
                if self.hindsight.revised - set(REACH_FACTS) and 4 * (wasted + done) < count:
                    wasted += done
                    break
            else:
                if not assumed_wrongly(window, self.hindsight):
                    window.source, self._stops = self, stops
                    return window
            del window
            rests_on_revised = any("slots" in name or name == "slabs" for name in self.hindsight.revised)
            self.hindsight.begin_pass(forget=REACH_FACTS if rests_on_revised else ())

    def _remember(self, carry: Carry) -> None:
        if len(carry.trace) <= WINDOW_EVENTS // 4:  # larger ones would cost more memory than a window
            self._latest.append(carry)

    def look_again(self, keep: Gather) -> Analysis:
        """The last window of another pass, which has the peaks and whatever `keep` keeps."""

        def gather(window: Analysis) -> None:
            gather_memory(window)
            keep(window)

        return self.analyse(gather)

    def part(self, start: int, stop: int, carry: Carry | None = None, keep: NDArray[np.int64] | None = None) -> Trace:
        """Events `start` up to `stop`, held whole, with what was alive at their start, as `cut_part` gives them.

        A `carry` from before `start` spares the reading of what it stands for. `keep` are earlier events to have rows.
        """
        count, saved = len(self.file), [carry]
        if carry is None and keep is None:
            saved += [each for each in self._latest if each.next_event <= start]
        for window in self.windows(saved[-1], saved.append) if start else ():
            del saved[:-1]
            if window.trace.number(len(window.events) - 1) >= start:
                break
            window.past.keep(*() if keep is None else [window.trace.rows_from(keep)])
        first = saved[-1].next_event if saved[-1] else 0
        # `cut_part` may go on to the end of a pool's retries.
        pieces = list(self.file.pieces(first, stop + RETRY_EVENTS))
        window = open_window(saved[-1], pieces, self.hindsight, count, is_last=stop + RETRY_EVENTS >= count)
        start, stop = window.trace.rows_from(np.array([start, stop])).tolist()
        return cut_part(window.trace, start, stop, window.blocks)


def assumed_wrongly(window: Analysis, hindsight: Hindsight) -> bool:
    """Whether any answer so far may rest on something that later events have disproved."""
    return bool(hindsight.revised - set(() if _has_data_races(window) else REACH_FACTS))


def _has_data_races(window: Analysis) -> bool:
    """Every window keeps a pair for each such race that was found so far."""
    return window.has_order and any(len(each.of(Hazard.DATA)) for each in (window.order, window.promised_order) if each)
