"""Times a replay on the GPU beside a bare C++ loop over the same RMM pool.

python benchmarks/replay_gpu.py --allocations 100000
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from rmm_build import build

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "replay")]
from programs import random_requests  # noqa: E402

from allotrace.replay import Replayer  # noqa: E402
from allotrace.units import GIB  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--allocations", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    replayer = Replayer(random_requests(1, count=arguments.allocations), "gpu")
    requests = replayer.plan.requests[["kind", "size", "partner"]].tolist()
    lines = "".join(f"{kind} {size} {max(partner, 0)}\n" for kind, size, partner in requests)
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        loop = build("replay_loop.cpp", Path(folder, "replay_loop"))
        for _ in range(arguments.rounds):
            bare = float(subprocess.check_output([loop, str(GIB)], input=lines, text=True))
            began = perf_counter()
            result = replayer.run("pool,initial=1GiB")
            rounds.append((perf_counter() - began, bare, result.allocator_seconds, result.seconds))
    whole, *times = map(median, zip(*rounds, strict=True))
    print(f"{len(requests):,} requests. The whole replay took {whole:.1f} s, with its processes and its recorded run.")
    for name, seconds in zip(("C++ loop", "allocator time", "total"), times, strict=True):
        print(f"{name:15}{seconds / len(requests) * 1e6:6.2f} us a request{seconds / times[0]:6.2f}x")


if __name__ == "__main__":
    main()
