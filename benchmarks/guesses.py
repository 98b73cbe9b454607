"""How often the guesses from kernels' arguments are right, judged by recordings in kernels mode.

    python benchmarks/guesses.py [--kernels] TRACE...

An argument counts if its launch was watched. One whose block was not touched is left out where a tensor map may have
been used. With --kernels, the kernels behind the wrong guesses are listed.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.access.accesses import Reach
from allotrace.analysis.access.kernel_signatures import Trust
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.model.keys import pair_keys
from allotrace.trace.events import Mask, Rows
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Flag, Footprint, Op


def guesses(analysis: Analysis) -> Iterator[tuple[str, Rows, Mask]]:
    """Each kind of guess, with the launches that it was made about and whether it was right."""
    seen, events, arguments = analysis.footprints, analysis.events, analysis.arguments
    keys = pair_keys(seen.kernel_row, seen.block)
    touched, written = keys[seen.is_range], keys[seen.is_range & seen.has(Footprint.WRITE)]
    is_judged = seen.is_seen_whole & (events.op == Op.LAUNCH) & ~events.has(Flag.VENDOR)

    words = is_judged[arguments.row] & arguments.is_live & ~analysis.ownership.is_opaque[arguments.block]
    given = pair_keys(arguments.row, arguments.block)
    for trust in (Trust.SURE, Trust.LIKELY):
        some = words & (arguments.trust == trust)
        yield f"a {trust.name.lower()} pointer's block is used", arguments.row[some], np.isin(given[some], touched)
    some = words & ~np.isin(given, given[arguments.is_use])
    yield "a doubtful pointer's block is not used", arguments.row[some], ~np.isin(given[some], touched)

    table = analysis.accesses_from_calls()
    table = table[is_judged[table["row"]] & (table["reach"] != Reach.UNKNOWN)]
    table = table[np.isin(pair_keys(table["row"], table["block"]), touched)]
    writes = table[table["writes"]]
    yield "a block is written", writes["row"], np.isin(pair_keys(writes["row"], writes["block"]), written)
    reads = table[~table["writes"] & (table["reach"] <= Reach.INDEXED)]
    reads = reads[~np.isin(pair_keys(reads["row"], reads["block"]), pair_keys(writes["row"], writes["block"]))]
    yield "a block is only read", reads["row"], ~np.isin(pair_keys(reads["row"], reads["block"]), written)
    is_exact = table["reach"] == Reach.EXACT
    for reach, some, text in (
        (Reach.EXACT, table[is_exact], "the byte pointed at is touched"),
        (Reach.COVERING, table[is_exact & (table["end"] > table["start"] + 1)], "the whole tensor is touched"),
        (Reach.COVERING, table[table["reach"] == Reach.COVERING], "the whole block is touched"),
    ):
        right = []
        order = np.argsort(keys)
        for access, key in zip(some, pair_keys(some["row"], some["block"]), strict=True):
            own = seen.table[order[slice(*np.searchsorted(keys, [key, key + 1], sorter=order))]]
            holds = (own["start"] <= access["start"]) & (access["start"] < own["end"])
            # A kernel may use only some bytes of its last element.
            is_whole = own["end"].max() - own["start"].min() + 8 > analysis.blocks.size[access["block"]]
            right.append(holds.any() if reach == Reach.EXACT else is_whole)
        yield text, some["row"], np.array(right, bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--kernels", action="store_true")
    options = parser.parse_args()
    totals: Counter[str] = Counter()
    wrong: dict[str, Counter[str]] = {}
    for path in options.traces:
        analysis = Analysis(load_trace(path))
        for name, rows, is_right in guesses(analysis):
            totals[name] += len(rows)
            wrong.setdefault(name, Counter()).update(kernel_name(analysis.trace.label(row)) for row in rows[~is_right])
    for name, total in totals.items():
        print(f"{name:40} wrong for {wrong[name].total():7,} of {total:8,}")
        for kernel, count in wrong[name].most_common(12) if options.kernels else ():
            print(f"    {count:7,} {kernel[:100]}")


if __name__ == "__main__":
    main()
