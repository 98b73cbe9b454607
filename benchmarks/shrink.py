"""Times `shrink` on a synthetic training run whose only race is in its last step.

python benchmarks/shrink.py --events 200000
"""

import argparse
from time import perf_counter

import numpy as np
from synthetic import training_trace

from allotrace.analysis import Analysis
from allotrace.replay.shrink.minimize import Setting, shrink
from allotrace.replay.shrink.reproducer import write_reproducer
from allotrace.trace.schema import Op


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=200_000)
    trace = training_trace(parser.parse_args().events)
    last_wait = trace.events.where(Op.STREAM_WAIT)[-1]
    analysis = Analysis(trace.take(np.delete(np.arange(len(trace)), last_wait)))

    began = perf_counter()
    shrunk = shrink(analysis, Setting(), lambda findings: findings[0])
    write_reproducer(shrunk, analysis)
    seconds = perf_counter() - began
    print(f"{shrunk.finding.kind}: {len(analysis.trace):,} events to {len(shrunk.rows):,} in {seconds:.2f} s")


if __name__ == "__main__":
    main()
