"""A long generation loop, with a leak and a race planted late, as `top` and `check` see it.

Needs a GPU, PyTorch and transformers.

    python benchmarks/long_run.py [--seconds 300] [--max-size 256MiB] [--keep FOLDER]

This process watches the recording with `top`'s code, at its default interval. Half way to the leak it has
`allotrace snapshot` run. It exits 1 if a planted bug is missed, or anything else draws a warning.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from host_bound import gpt2_generation

PLANTED = ("leak", "free-race")
INTERVAL = 1.0
LEAST_SECONDS = 15

# A command prints its own peak, since getrusage's would begin at the size of this process.
COMMAND = """
import atexit, sys, allotrace.cli
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
allotrace.cli.main()
"""


def schedule(seconds: float) -> tuple[float, float]:
    """When the leak begins, and when the race happens."""
    return seconds - max(10, seconds / 10), seconds - max(6, seconds / 20)


def serve(seconds: float) -> None:
    """Prints the name and the time of each thing that it begins."""
    import torch

    def announce(what: str) -> None:
        print(f"@{what} {time.monotonic()}", flush=True)

    generate, side, kept = gpt2_generation(), torch.cuda.Stream(), []
    total, has_raced = torch.zeros(1 << 16, device="cuda"), False
    generate()
    announce("loop")
    began, (leak_at, race_at) = time.monotonic(), schedule(seconds)
    while (now := time.monotonic() - began) < seconds:
        generate()
        scores = torch.rand(1 << 18, device="cuda")
        if now >= leak_at:
            if not kept:
                announce("leak")
            kept.append(scores)
        data = torch.ones(1 << 16, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total += data
        if now >= race_at and not has_raced:
            announce("free-race")
            has_raced = True
        else:
            torch.cuda.current_stream().wait_stream(side)
        del data
    torch.cuda.synchronize()
    announce("end")


class Program:
    """The recorded process."""

    def __init__(self, trace: Path, seconds: float, max_size: str | None) -> None:
        settings = {"ALLOTRACE": "1", "ALLOTRACE_OUT": str(trace)} | (
            {"ALLOTRACE_MAX_SIZE": max_size} if max_size else {}
        )
        command = [sys.executable, os.path.abspath(__file__), "--serve", "--seconds", str(seconds)]
        self.process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
        self.times: dict[str, float] = {}
        self.has_exited = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for what, when in (line[1:].split() for line in self.process.stdout or () if line.startswith("@")):
            self.times[what] = float(when)
        self.process.wait()
        self.times["exit"] = time.monotonic()
        self.has_exited.set()


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int


def run_command(*arguments: str | Path) -> Finished:
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", COMMAND, *arguments], capture_output=True, text=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"allotrace {arguments[0]} failed: {done.stderr}")
    return Finished(done.stdout, time.monotonic() - began, int(done.stderr.split()[-1]) << 10)


class Watched:
    """What `top` showed, and when."""

    def __init__(self) -> None:
        self.first_shown: dict[str, float] = {}
        self.unplanted: set[str] = set()
        self.refreshes: list[float] = []
        self.most_disk = 0
        self.screen = ""


def refreshes(trace: Path, program: Program, watched: Watched) -> Iterator[None]:
    """Yields after each, until the program has exited."""
    from allotrace.analysis.findings.finding import Severity
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.live.text import render_once
    from allotrace.live.watch import Watch
    from allotrace.trace.discovery import find_run

    watch = Watch(trace, find_run(trace), load_policy((), None))
    while True:
        began = time.monotonic()
        (status,) = watch.refresh()
        screen, now = render_once([status], 4).plain, time.monotonic()
        watched.refreshes.append(now - began)
        watched.screen = screen if status.is_running else watched.screen
        watched.unplanted |= {status.problem} - {""}
        for finding in (each for each in status.findings if each.severity != Severity.NOTE):
            if finding.kind in PLANTED and finding.kind in program.times:
                watched.first_shown.setdefault(finding.kind, now)
            else:
                watched.unplanted.add(f"{finding.kind}: {finding.message}")
        with suppress(OSError):
            disk = sum(journal.stat().st_blocks * 512 for journal in trace.parent.glob("*.journal"))
            watched.most_disk = max(watched.most_disk, disk)
        yield
        if program.has_exited.wait(max(INTERVAL - (time.monotonic() - began), INTERVAL / 4)):
            return


def measure(folder: Path, seconds: float, max_size: str | None) -> bool:
    """Whether the planted bugs were found, and nothing else."""
    trace, copy = folder / "trace.arrow", folder / "snapshot.arrow"
    program, watched = Program(trace, seconds, max_size), Watched()
    while "loop" not in program.times:
        if program.has_exited.wait(0.05):
            raise SystemExit("the program did not start")
    snapshot: Future[Finished] | None = None
    with ThreadPoolExecutor() as commands:
        for _ in refreshes(trace, program, watched):
            if not snapshot and time.monotonic() - program.times["loop"] >= schedule(seconds)[0] / 2:
                snapshot = commands.submit(run_command, "snapshot", str(program.process.pid), "-o", copy)
        if program.process.returncode or not snapshot:
            raise SystemExit(f"the program ended with status {program.process.returncode}")
        taken = snapshot.result()
        summaries = [commands.submit(run_command, "summary", path, "--json") for path in (trace, copy)]
        check = run_command("check", trace, "--json")
    events, copied = (json.loads(each.result().output)["events"] for each in summaries)
    alarms = [each for each in json.loads(check.output)["findings"] if each["severity"] != "note"]
    times, later = program.times, sorted(watched.refreshes[1:])
    written = trace.stat().st_ctime - (time.time() - time.monotonic()) - times["end"]
    ended = times["exit"] - times["end"]

    print(f"{watched.screen}\n")
    print(f"the run    {events:,} events in the trace, after {times['end'] - times['loop']:.0f} s")
    for kind in PLANTED:
        shown = watched.first_shown.get(kind)
        print(f"top        {kind}: " + (f"shown after {shown - times[kind]:.1f} s" if shown else "NOT SHOWN"))
    print(f"top        a refresh takes {later[len(later) // 2]:.2f} s, and at most {later[-1]:.2f} s")
    for alarm in sorted(watched.unplanted):
        print(f"top        NOT PLANTED: {alarm}")
    print(f"snapshot   {copied:,} events in {taken.seconds:.1f} s and {taken.peak_bytes / 2**30:.2f} GiB")
    print(f"journal    at most {watched.most_disk / 1e6:,.0f} MB, {watched.most_disk / events:.1f} bytes an event")
    print(f"trace      {trace.stat().st_size / events:.1f} bytes an event")
    print(f"exit       the trace is there after {written:.2f} s, and Python ends after {ended:.2f} s")
    print(f"check      {check.seconds:.1f} s and {check.peak_bytes / 2**30:.2f} GiB")
    for alarm in alarms:
        print(f"check      {alarm['kind']}: {alarm['message']}")
    is_checked = sorted(alarm["kind"] for alarm in alarms) == sorted(PLANTED)
    return is_checked and len(watched.first_shown) == len(PLANTED) and not watched.unplanted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=300, help=f"of the loop; {LEAST_SECONDS} at least")
    parser.add_argument("--max-size", help="record under this size cap")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the trace and the snapshot")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds < LEAST_SECONDS:
        parser.error(f"--seconds must be {LEAST_SECONDS} at least")
    if options.serve:
        return serve(options.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        if options.keep:
            options.keep.mkdir(parents=True)
        sys.exit(not measure(options.keep or Path(scratch), options.seconds, options.max_size))


if __name__ == "__main__":
    main()
