"""A run's processes side by side: their totals, the cards that they share, and the ones that differ."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import median_low
from typing import Any, Final, NamedTuple

from allotrace.analysis.memory.summary import Totals
from allotrace.analysis.model.roles import ROLES
from allotrace.analysis.windows.opening import WHOLE_SETTING
from allotrace.multiprocess.process_summary import CardUse, Holder, ProcessSummary, Steps
from allotrace.trace.discovery import list_names
from allotrace.trace.metadata import Device
from allotrace.units import MIB

UNUSUAL: Final = 1.5
"""A peak this many times above or below the others' median stands out..."""
LEAST_DIFFERENCE: Final = MIB
"""...if it also differs by this much."""


@dataclass(frozen=True)
class Card:
    device: Device
    host: str
    users: list[str]
    live: Steps
    reserved: Steps
    live_at_exit: int
    lacks_slabs: bool
    uses: list[tuple[ProcessSummary, CardUse]]

    @property
    def is_estimate(self) -> bool:
        """A thinned curve has its own peak exactly, but not its value at another's."""
        return len(self.uses) > 1 and any(digest.is_thinned for digest, _ in self.uses)


class Compared(NamedTuple):
    holder: Holder
    usual: int  # the median of what the same site or range held at the other processes' own peaks


class RunSummary:
    def __init__(self, summaries: list[ProcessSummary], problems: list[str] | None = None) -> None:
        self.summaries = summaries
        self.problems = problems or []
        """Why some of the run's traces are not among the digests."""

    @cached_property
    def cards(self) -> list[Card]:
        """The fullest first. Processes that share one are added up by the clock."""
        users: defaultdict[object, list[tuple[ProcessSummary, CardUse]]] = defaultdict(list)
        for digest in self.summaries:
            for use in digest.cards:
                # An index alone says nothing: each process may have its own CUDA_VISIBLE_DEVICES.
                users[use.device.uuid or (digest.path, use.device.index)].append((digest, use))
        cards = [
            Card(
                some[0][1].device,
                some[0][0].meta.host,
                [digest.name for digest, _ in some],
                Steps.sum([use.live for _, use in some]),
                Steps.sum([use.reserved for _, use in some]),
                sum(use.live_at_exit for _, use in some),
                any(digest.lacks_slabs for digest, _ in some),
                some,
            )
            for some in users.values()
        ]
        return sorted(cards, key=lambda card: -card.live.peak)

    @cached_property
    def totals(self) -> Totals:
        parts = [digest.totals for digest in self.summaries]
        return Totals(
            sum(part.events for part in parts),
            sum(part.allocations for part in parts),
            sum(part.failed_allocations for part in parts),
            max((card.live.peak for card in self.cards), default=0),
            max((card.live_at_exit for card in self.cards), default=0),
            all(part.complete for part in parts) and not self.problems,
        )

    @cached_property
    def peak_by_role(self) -> dict[str, int]:
        """On the fullest card. It takes processes that were summarized with their `summary`."""
        sizes = dict.fromkeys(ROLES, 0)
        for card in self.cards[:1]:
            if len(card.uses) == 1:
                return sizes | dict(card.uses[0][0].summary.get("peak_by_role", {}))
            time = int(card.live.times[card.live.bytes.argmax()])
            for _, use in card.uses:
                for role, steps in zip(ROLES, use.roles, strict=False):
                    sizes[role] += steps.at(time)
            sizes["other"] += card.live.peak - sum(sizes.values())  # the clock cannot order events of the same instant
        return sizes

    @cached_property
    def _workers(self) -> list[ProcessSummary]:
        """A launcher or a data loader, which holds no device memory, is not one to compare with."""
        return [
            digest for digest in self.summaries if digest.totals.peak_live_bytes or digest.totals.failed_allocations
        ]

    @cached_property
    def fullest(self) -> ProcessSummary:
        return max(self.summaries, key=lambda digest: digest.totals.peak_live_bytes)

    def usual_peak(self, digest: ProcessSummary) -> int | None:
        """The median peak of the other processes."""
        peaks = [other.totals.peak_live_bytes for other in self._workers if other is not digest]
        return median_low(peaks) if peaks else None

    @cached_property
    def outliers(self) -> dict[str, str]:
        """The names of the processes that differ from most, and how."""
        failed = [digest.name for digest in self._workers if digest.totals.failed_allocations]
        killed = [digest.name for digest in self.summaries if not digest.totals.complete]
        ways: defaultdict[str, list[str]] = defaultdict(list)
        for digest in self._workers:
            peak, usual = digest.totals.peak_live_bytes, self.usual_peak(digest)
            if usual and abs(peak - usual) >= LEAST_DIFFERENCE:
                if peak >= usual * UNUSUAL:
                    ways[digest.name].append(f"{peak / usual:,.1f} times the others' median peak")
                elif peak * UNUSUAL <= usual and len(self._workers) > 2:
                    ways[digest.name].append(f"{peak / usual:.0%} of the others' median peak")
        if len(ways) * 2 > len(self._workers):
            # They all differ, so only the highest is worth pointing at.
            ways = defaultdict(list, {name: how for name, how in ways.items() if name == self.fullest.name})
        for names, among, how in ((failed, self._workers, "a request failed"), (killed, self.summaries, "incomplete")):
            for name in names if len(names) * 2 <= len(among) else ():
                ways[name].append(how)
        return {name: ", ".join(how) for name, how in ways.items()}

    def compared(self, digest: ProcessSummary, key: str, most: int) -> list[Compared]:
        """The process's largest holders at its peak, by site, library or mark."""
        others = [{h.name: h.bytes for h in other.holders[key]} for other in self._workers if other is not digest]
        return [
            Compared(holder, median_low([sizes.get(holder.name, 0) for sizes in others] or [0]))
            for holder in digest.holders[key][:most]
        ]

    def sentences(self, by_process: dict[str, list[str]]) -> list[str]:
        """Each sentence once, with the processes that it is about unless that is all of them."""
        about: defaultdict[str, list[str]] = defaultdict(list)
        for name, sentences in by_process.items():
            for sentence in dict.fromkeys(sentences):
                about[sentence].append(name)
        return [
            sentence if len(names) == len(self.summaries) else f"{list_names(names)}: {sentence}"
            for sentence, names in about.items()
        ]

    @cached_property
    def limits(self) -> list[str]:
        lost = [f"Left out: {problem}" for problem in self.problems]
        return self.sentences({digest.name: digest.limits for digest in self.summaries}) + self.estimates + lost

    @property
    def estimates(self) -> list[str]:
        """A sentence for each card whose figures are not exact."""
        return [
            f"The peak of the card that {list_names(card.users)} share is an estimate, as their traces are long. "
            f"To have it exact, set {WHOLE_SETTING} above their numbers of events."
            for card in self.cards
            if card.is_estimate
        ]

    def to_json(self) -> dict[str, Any]:
        def process(digest: ProcessSummary) -> dict[str, Any]:
            who = {"name": digest.name, "trace": str(digest.path), "host": digest.meta.host, "pid": digest.meta.pid}
            return who | {"stands_out": self.outliers.get(digest.name)} | digest.summary

        def card(card: Card) -> dict[str, Any]:
            return {
                "uuid": card.device.uuid or None,
                "name": card.device.name,
                "host": card.host,
                "total_bytes": card.device.total_bytes or None,
                "processes": card.users,
                "peak_is_estimate": card.is_estimate,
                "peak_live_bytes": card.live.peak,
                "peak_reserved_bytes": None if card.lacks_slabs else card.reserved.peak,
            }

        return asdict(self.totals) | {
            "peak_by_role": self.peak_by_role,
            "processes": [process(digest) for digest in self.summaries],
            "cards": [card(each) for each in self.cards],
            "unreadable": self.problems,
        }
