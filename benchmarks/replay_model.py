"""Times a replay on each model, on a synthetic training run.

python benchmarks/replay_model.py --events 2000000
"""

import argparse
from itertools import pairwise
from time import perf_counter

from synthetic import training_trace

from allotrace.analysis import Analysis
from allotrace.replay import parse_spec
from allotrace.replay.build_trace import assemble
from allotrace.replay.fit import CANDIDATES
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.room import Room


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--live-blocks", type=int, default=10_000)
    parser.add_argument("--mr", action="append")
    arguments = parser.parse_args()
    trace = training_trace(arguments.events, arguments.streams, arguments.live_blocks)

    began = perf_counter()
    plan = Plan(Analysis(trace))
    device = RecordedDevice(plan, 0)
    planning = perf_counter() - began
    print(f"{len(trace):,} events, {len(plan.requests):,} requests. Seconds; the plan takes {planning:.2f} once.")
    print(f"{'allocator':24}   model  assembly   check  M events/s  with the check")
    for mr in arguments.mr or CANDIDATES:
        layout = device.under(parse_spec(mr), Room())[0]
        marks = [perf_counter()]
        outcome = layout.simulate(device.requests)
        marks.append(perf_counter())
        replayed = assemble(plan, {0: layout}, {0: outcome}, len(plan.trace) - 1, trace.meta)
        marks.append(perf_counter())
        findings = Analysis(replayed).findings
        marks.append(perf_counter())
        model, assembly, check = (after - before for before, after in pairwise(marks))
        rates = [len(trace) / 1e6 / (planning + model + assembly + extra) for extra in (0, check)]
        alarms = [finding.kind for finding in findings if finding.severity != "note"]
        print(f"{mr:24}{model:8.2f}{assembly:10.2f}{check:8.2f}{rates[0]:12.2f}{rates[1]:16.2f}  {' '.join(alarms)}")


if __name__ == "__main__":
    main()
