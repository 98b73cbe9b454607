"""Times a replay on the GPU beside a bare C++ loop over the same RMM pool.

python benchmarks/replay_gpu.py --allocations 100000
"""

import argparse
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from time import perf_counter

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent / "tests"), str(HERE.parent / "tests" / "replay")]
from programs import random_requests  # noqa: E402

from allotrace.replay import Replayer  # noqa: E402
from allotrace.units import GIB  # noqa: E402


def build(loop, packages):
    """Against the headers and libraries in RMM's and CUDA's wheels."""
    roots = [packages / name for name in ("librmm", "rapids_logger", "nvidia/cu13")]
    folders = [folder for root in roots for folder in root.glob("lib*") if folder.is_dir()]
    if not loop.exists():
        includes = [f"-I{root}/include" for root in roots] + [f"-I{roots[0]}/include/rapids"]
        libraries = [*(f"-L{folder}" for folder in folders), "-lrmm", "-lrapids_logger", "-l:libcudart.so.13"]
        command = ["g++", "-std=c++20", "-O2", "-DNDEBUG", *includes, HERE / "replay_loop.cpp", *libraries, "-o", loop]
        subprocess.run(command, check=True)
    return {**os.environ, "LD_LIBRARY_PATH": ":".join([*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--allocations", type=int, default=100_000)
    parser.add_argument("--loop", type=Path, default=Path("replay_loop"), help="built if it does not exist")
    parser.add_argument("--packages", type=Path, default=Path(sysconfig.get_path("platlib")))
    arguments = parser.parse_args()
    environment = build(arguments.loop, arguments.packages)

    replayer = Replayer(random_requests(1, count=arguments.allocations), "gpu")
    requests = replayer.plan.requests[["kind", "size", "partner"]].tolist()
    lines = "".join(f"{kind} {size} {max(partner, 0)}\n" for kind, size, partner in requests)
    command = [arguments.loop.resolve(), str(GIB)]
    bare = float(subprocess.check_output(command, input=lines, text=True, env=environment))
    began = perf_counter()
    result = replayer.run("pool,initial=1GiB")
    whole = perf_counter() - began
    print(f"{len(requests):,} requests. The whole replay took {whole:.1f} s, with its processes and its recorded run.")
    for name, seconds in (("C++ loop", bare), ("allocator time", result.allocator_seconds), ("total", result.seconds)):
        print(f"{name:15}{seconds / len(requests) * 1e6:6.2f} us a request{seconds / bare:6.2f}x")


if __name__ == "__main__":
    main()
