"""A long run's disk and its time at exit, with and without compaction. It uses the tests' stand-in driver, and no GPU.

python benchmarks/journal.py [--events 1e6 1e7] [--rate 2e5] [--uncompacted-up-to 1e7]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SUPPORT = Path(__file__).resolve().parents[1] / "tests" / "support"
sys.path.insert(0, str(SUPPORT))

import fake_cuda  # noqa: E402

# Each step is an allocation, a launch with one pointer, and a free.
PROGRAM = """
import sys, time, fake_cuda as cu
steps, rate, began = int(sys.argv[1]) // 3, float(sys.argv[2]) / 3, time.monotonic()
for first in range(1, steps + 1, 1000):
    time.sleep(max(began + first / rate - time.monotonic(), 0))
    cu.steps(first, min(first + 1000, steps + 1))
print(time.monotonic(), flush=True)
"""


def measure(driver: Path, events: int, rate: float, compact: bool) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), {"ALLOTRACE": "1", "ALLOTRACE_COMPACT": str(int(compact))}
        environment = os.environ | settings | {"ALLOTRACE_CUPTI": str(driver), "PYTHONPATH": str(SUPPORT)}
        command, pipes = [sys.executable, "-c", PROGRAM, str(events), str(rate)], {"stdout": -1, "stderr": -1}
        program, disk, compactor, seconds, memory = (
            subprocess.Popen(command, cwd=folder, env=environment, **pipes),
            0,
            None,
            0,
            0,
        )
        os.set_blocking(program.stdout.fileno(), False)
        while not (ended := program.stdout.read()):
            time.sleep(0.1)
            with suppress(OSError, psutil.Error):
                for journal in folder.glob("*.journal"):
                    disk = max(disk, journal.stat().st_blocks * 512)
                    compactor = compactor or (find_compactor(journal) if compact else None)
                if compactor:
                    seconds, memory = sum(compactor.cpu_times()[:2]), max(memory, compactor.memory_info().rss)
        program.wait()
        exit_seconds, size = time.monotonic() - float(ended), (folder / "trace.arrow").stat().st_size
    return (
        f"{events:13,}{'yes' if compact else 'no':>11}{disk / 1e6:11,.0f} MB{disk / events:9.1f}{size / events:9.1f}"
        f"{exit_seconds:8.2f} s{seconds / events * 1e6:10.2f} µs{memory / 1e6:7.0f} MB"
    )


def find_compactor(journal: Path) -> psutil.Process | None:
    return next(
        (each for each in psutil.process_iter(["cmdline"]) if str(journal) in (each.info["cmdline"] or ())), None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=float, nargs="+", default=[1e6, 1e7])
    parser.add_argument("--rate", type=float, default=2e5, help="events a second")
    parser.add_argument("--uncompacted-up-to", type=float, default=1e7, help="it takes 128 bytes of disk an event")
    options = parser.parse_args()
    print("       events  compacted     most disk  an event  in trace      exit  compactor's CPU an event, memory")
    with tempfile.TemporaryDirectory() as folder:
        driver = fake_cuda.build(Path(folder))
        for events in map(int, options.events):
            for compact in (True, False) if events <= options.uncompacted_up_to else (True,):
                print(measure(driver, events, options.rate, compact), flush=True)


if __name__ == "__main__":
    main()
