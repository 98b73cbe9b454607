"""A block is used on one stream before it has become valid on the stream that allocated it."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.access.happens_before import Hazard
from allotrace.analysis.access.kernel_signatures import Trust
from allotrace.analysis.advice import race_advice
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE


def find(analysis: Analysis) -> Iterator[Finding]:
    blocks, events, accesses = analysis.blocks, analysis.events, analysis.accesses
    # A pool's block is there at once, so only an earlier tenant's unfinished work makes an early use a race.
    reuses = analysis.order.of(Hazard.REUSE)
    reuses = reuses[reuses["before_allocation"] & ~analysis.ownership.in_graph_pool[accesses["block"][reuses["first"]]]]
    pairs = np.concatenate([analysis.order.of(Hazard.ALLOC), reuses])
    pairs = pairs[~analysis.ownership.in_graph_pool[pairs["block"]]]
    is_sure = (pairs["hazard"] == Hazard.ALLOC) & (accesses["trust"][pairs["second"]] == Trust.SURE)
    for index, count in analysis.repeats(
        pairs["second_row"],
        blocks.alloc[pairs["block"]],
        by=(is_sure, pairs["order_unknown"]),
        key="alloc-race",
        pairs=pairs,
    ):
        pair = pairs[index]
        use, alloc = Row(pair["second_row"]), Row(blocks.alloc[pair["block"]])
        user, owner = (analysis.streams.name(events.stream[row]) for row in (use, alloc))
        earlier = NONE if pair["first"] == NONE else int(pair["first_row"])
        wait = race_advice.wait_between(
            analysis, race_advice.dialect(analysis, use, alloc), (use, "user"), (alloc, "owner")
        )
        yield analysis.finding(
            "alloc-race",
            Severity.NOTE if pair["order_unknown"] else Severity.ERROR if is_sure[index] else Severity.WARNING,
            f"{user} uses {analysis.describe_block(pair['block'])} without waiting for its allocation on {owner}",
            f"after the allocation, make {user} wait for {owner}: {wait}; or allocate on the stream that uses it",
            [("use", use), ("allocation", alloc), ("previous tenant", earlier)],
            pair["block"],
            count=count,
            missing_wait=(alloc, use),
        )
