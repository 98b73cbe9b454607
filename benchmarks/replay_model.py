"""Times `replay` and `fit` on the models, on a synthetic training run.

    python benchmarks/replay_model.py [--events N] [--mr SPEC]...

Each figure is of a whole process, start-up included. With several jobs, the memory is that of the largest process.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from analysis import measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--live-blocks", type=int, default=10_000)
    parser.add_argument("--mr", action="append", default=[], help="by default, fit tries all that it usually does")
    parser.add_argument("--jobs", help="for fit")
    parser.add_argument("--repeat", type=int, default=1)
    arguments = parser.parse_args()
    commands = [["replay"], *(["replay", "--mr", mr] for mr in arguments.mr or ["pool"])]
    commands.append(
        ["fit", *(f"--mr={mr}" for mr in arguments.mr), *([f"-j{arguments.jobs}"] if arguments.jobs else [])]
    )
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        path = Path(folder, "trace.arrow")
        sizes = [
            f"--{name.replace('_', '-')}={getattr(arguments, name)}" for name in ("events", "streams", "live_blocks")
        ]
        subprocess.run([sys.executable, Path(__file__).with_name("synthetic.py"), path, *sizes], check=True)
        for command in commands:
            figures = measure(["-m", "allotrace", *command, "--backend", "model", path], arguments.repeat)
            print(f"{' '.join(command):24}{figures}", flush=True)


if __name__ == "__main__":
    main()
