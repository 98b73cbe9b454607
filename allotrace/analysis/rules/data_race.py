"""Two accesses that overlap, of which one writes, and that nothing orders."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.accesses import Reach
from allotrace.analysis.access.happens_before import Hazard
from allotrace.analysis.access.watched_accesses import surely_overlap
from allotrace.analysis.advice import race_advice
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.rules._witness import kernel_of, with_kernel_lines, witness
from allotrace.arrays import append
from allotrace.trace.events import Mask
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag, Footprint, Memory, Op


def find(analysis: Analysis) -> Iterator[Finding]:
    pairs = analysis.order.of(Hazard.DATA)
    yield from _findings(analysis, pairs, is_ordered_in_practice=False)
    if strict := analysis.promised_order:
        more = strict.of(Hazard.DATA)
        yield from _findings(analysis, more[~np.isin(more["second"], pairs["second"])], is_ordered_in_practice=True)


def _findings(analysis: Analysis, pairs: NDArray[np.void], is_ordered_in_practice: bool) -> Iterator[Finding]:
    events = analysis.events
    if analysis.has_footprints:
        # NVIDIA's libraries divide a matrix between streams of their own, in shapes that we cannot follow.
        is_divided = ~_flag_of(analysis, pairs, Footprint.EXACT).all(axis=0)
        is_divided &= events.has(Flag.VENDOR, pairs["first_row"]) & events.has(Flag.VENDOR, pairs["second_row"])
        is_divided &= (analysis.access_footprints[pairs["first"]] != NONE) & (
            analysis.access_footprints[pairs["second"]] != NONE
        )
        pairs = pairs[~(is_divided | _flag_of(analysis, pairs, Footprint.ATOMIC).all(axis=0))]
    first, second = analysis.accesses[pairs["first"]], analysis.accesses[pairs["second"]]
    reaches = np.sort([first["reach"], second["reach"]], axis=0)
    is_proved = (reaches[0] <= Reach.WHOLE_RANGE) & (reaches[1] <= Reach.WHOLE_RANGE)
    # A deep recording saw the kernel write the very byte at which a framework's kernel begins.
    ranged = np.where(first["reach"] < second["reach"], first["row"], second["row"])
    is_proved |= (reaches[0] <= Reach.WHOLE_RANGE) & (reaches[1] == Reach.EXACT) & (events.op[ranged] == Op.LAUNCH)
    # One kernel launched twice on one pointer is the usual way to work on two halves.
    is_split = (first["reach"] == Reach.COVERING) & (events.label[first["row"]] == events.label[second["row"]])
    in_doubt = pairs["order_unknown"] | is_split | is_ordered_in_practice
    if analysis.trace.meta.deep:
        in_doubt |= analysis.observations.wrote_other_bytes(first["row"], second["row"], pairs["block"])
    is_unsure = np.zeros(len(pairs), bool)
    if analysis.has_footprints:
        is_rough = np.logical_or(*_flag_of(analysis, pairs, Footprint.ROUGH))
        is_unsure = ~surely_overlap(first, second, is_rough)
        in_doubt |= is_unsure
    key, by = ("data-race", is_ordered_in_practice), (is_proved, in_doubt)
    for index, count in analysis.repeats(pairs["second_row"], pairs["first_row"], by=by, key=key, pairs=pairs):
        pair, earlier, later = pairs[index], first[index], second[index]
        severity = Severity.NOTE if in_doubt[index] else Severity.ERROR if is_proved[index] else Severity.WARNING
        before, after = Row(pair["first_row"]), Row(pair["second_row"])
        one, other = (analysis.streams.name(events.stream[row]) for row in (after, before))
        what = analysis.describe_block(pair["block"])
        message = f"{one} {_verb(later)} {what} while {other} may still be {_verb(earlier, 'ing')} it"
        if is_ordered_in_practice:
            message += "; only a copy that blocks in practice, though CUDA does not promise it, keeps them apart"
        library = race_advice.dialect(analysis, after, before, Row(analysis.blocks.alloc[pair["block"]]))
        is_host = events.stream[after] == NONE
        wait = (
            library.sync_code
            if is_host
            else race_advice.wait_between(analysis, library, (after, "later"), (before, "earlier"))
        )
        ops = [(_role(later), after), (f"earlier {_role(earlier)}", before)]
        ops += [("captured", access["row"]) for access in (later, earlier)]
        seen = [int(at) for at in analysis.access_footprints[[pair["second"], pair["first"]]] if at != NONE]
        ops += [("captured", analysis.footprints.kernel_row[at]) for at in seen]
        finding = analysis.finding(
            "data-race",
            severity,
            message,
            f"make {one} wait for {other} first: {wait}",
            ops,
            pair["block"],
            count=count,
            details=(*_bytes_seen(analysis, seen, is_unsure[index]), *_hints(analysis, before, after)),
            missing_wait=(before, after),
        )
        yield with_kernel_lines(analysis, finding, *seen) if seen else finding


def _flag_of(analysis: Analysis, pairs: NDArray[np.void], flag: Footprint) -> Mask:
    """For the first and the second access of each pair, whether it has a footprint with this flag."""
    has_flag = append(analysis.footprints.has(flag), False)
    return np.array([has_flag[analysis.access_footprints[pairs[name]]] for name in ("first", "second")])


def _bytes_seen(analysis: Analysis, indices: list[int], is_unsure: bool) -> Iterator[str]:
    for index in indices:
        yield f"Kernel {kernel_of(analysis, index)} {analysis.footprints.describe(index)}."
        yield witness(analysis, index, int(analysis.footprints.block[index]))
    if is_unsure:
        yield "The ranges overlap, but the bytes in them may only interleave."


def _role(access: np.void) -> str:
    return "write" if access["writes"] else "read" if access["reach"] <= Reach.INDEXED else "use"


def _verb(access: np.void, ending: str = "s") -> str:
    role = _role(access)
    return (role.removesuffix("e") if ending == "ing" else role) + ending


def _hints(analysis: Analysis, before: Row, after: int) -> Iterator[str]:
    """Name the usual reasons for thinking that the two were ordered."""
    events = analysis.events
    yield from race_advice.early_waits(analysis, before, Row(after))
    if events.op[before] in (Op.COPY, Op.MEMSET) and not events.has(Flag.ASYNC, before):
        source = "from pageable memory " if events.source_memory[before] == Memory.PAGEABLE else "on the device "
        yield f"{analysis.trace.name(before)} {source}may return before the device has been written."
    streams = [analysis.streams[int(events.stream[row])] for row in (before, after) if events.stream[row] != NONE]
    if any(Flag.LEGACY in s.flags for s in streams) and any(Flag.NON_BLOCKING in s.flags for s in streams):
        yield "A non-blocking stream and the default stream do not wait for each other."
