"""Times a replay on the GPU beside a bare C++ loop over the same RMM pool.

python benchmarks/replay_gpu.py --allocations 100000

A replay uses the pool in RMM's Python wheel. One compiled from RMM's headers is timed too, as the two builds differ.
"""

import argparse
import ctypes
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import rmm
from rmm_build import build

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS / "support")]
from programs import random_requests  # noqa: E402

from allotrace.replay import Replayer  # noqa: E402
from allotrace.units import GIB  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--allocations", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    replayer = Replayer(random_requests(1, count=arguments.allocations), "gpu")
    requests = np.array(replayer.plan.requests[["kind", "size", "partner"]].tolist(), np.int64)
    with tempfile.TemporaryDirectory() as folder:
        loops = ctypes.CDLL(build("replay_loop.cpp", Path(folder, "replay_loop.so"), "-shared", "-fPIC"))
    loops.serve_from_current.restype = loops.serve_from_own.restype = ctypes.c_double
    given = ctypes.c_void_p(requests.ctypes.data), ctypes.c_size_t(len(requests))
    rounds = []
    for _ in range(arguments.rounds):
        rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), GIB))
        bare = loops.serve_from_current(*given), loops.serve_from_own(*given, ctypes.c_size_t(GIB))
        began = perf_counter()
        result = replayer.run("pool,initial=1GiB")
        rounds.append((perf_counter() - began, *bare, result.allocator_seconds, result.seconds))
    whole, *times = map(median, zip(*rounds, strict=True))
    print(f"{len(requests):,} requests. The whole replay took {whole:.1f} s, with its processes and its recorded run.")
    names = ("C++ loop, the wheel's pool", "C++ loop, the headers' pool", "replay, allocator time", "replay, total")
    for name, seconds in zip(names, times, strict=True):
        print(f"{name:28}{seconds / len(requests) * 1e6:6.2f} us a request{seconds / times[0]:6.2f}x")


if __name__ == "__main__":
    main()
