"""Times the viewer on a large trace: the first picture, the frame rate at every zoom level, and the memory it takes.

    python benchmarks/viewer.py                  # 10 million made-up events
    python benchmarks/viewer.py --trace my.arrow
    python benchmarks/viewer.py --processes 256 --events 20000    # a run's folder, with that many events in each

It draws on the display if there is one, and off screen otherwise. Times count from the start of a new Python process
that takes the same steps as `allotrace view`. A frame is one move of the view and the repaint of the whole window.
Last, it times `allotrace report` on the same input, and gives the page's size.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

FRAMES = 40


def measure(path: Path, began: float) -> None:
    import allotrace.cli  # noqa: F401
    from allotrace.viewer.loading.preview import Reading

    reading = Reading(path)
    from PySide6.QtWidgets import QApplication

    from allotrace.viewer.app import run_until, start_qt
    from allotrace.viewer.window import Window

    start_qt()
    window = Window()
    session, background = window.session, window.session.background
    session.loader.open(reading)
    window.show()
    for what, ready in (
        ("window", lambda: True),
        ("first picture (of a large file: its start)", lambda: session.parts and session.parts.holdings),
        ("the whole trace", lambda: not session.parts.is_head),
        ("its address map", lambda: not background.is_running("map of all")),
        ("findings", lambda: not background.is_running()),
    ):
        run_until(lambda ready=ready: ready() or not background.is_running())
        QApplication.processEvents()
        memory = resource.getrusage(0).ru_maxrss / 1e6 * 1.024
        print(f"{what:42}{time.time() - began:6.2f} s ({time.process_time():5.2f} s of CPU) {memory:6.2f} GB")
    if session.run.overview:
        window.bar.processes.overlay.setChecked(True)
    assert session.parts and not session.parts.stopped, "the trace did not load"
    print(f"\n{len(session.parts.analysis.events):,} events, window {window.width()}x{window.height()}")

    def frame(move, *arguments) -> float:
        start = time.perf_counter()
        move(*arguments)
        QApplication.processEvents()
        return time.perf_counter() - start

    print("events in view  pan, fps  zoom, fps  95th pct frame  CPU a frame  map sharp after")
    low, high = session.parts.axis.whole
    middle, length = low + (high - low) * 0.6, (high - low) * 0.98
    while True:
        session.set_view(middle - length / 2, middle + length / 2)
        run_until(lambda: not background.is_running())
        start, stop = session.parts.axis.rows(session.view)
        cpu = time.thread_time()
        pans = [frame(session.pan, 0.01 * (-1) ** (k // 2)) for k in range(FRAMES)]
        zooms = [frame(session.zoom, 0.9 ** (-1) ** (k // 4)) for k in range(FRAMES)]
        cpu = (time.thread_time() - cpu) / (2 * FRAMES)  # other load on the machine hardly changes this
        settling = frame(run_until, lambda: not background.is_running())
        slow = statistics.quantiles(pans + zooms, n=20)[-1]
        rates = f"{FRAMES / sum(pans):9.0f} {FRAMES / sum(zooms):10.0f}"
        print(f"{stop - start:14,} {rates} {slow * 1e3:12.0f} ms {cpu * 1e3:9.1f} ms {settling * 1e3:13.0f} ms")
        if stop - start < 10 or length < session.parts.axis.shortest:
            break
        length /= 4
    print(f"\npeak resident memory {resource.getrusage(0).ru_maxrss / 1e6 * 1.024:.2f} GB")


def as_run(path: Path, processes: int) -> Path:
    """A folder with a copy of the trace for each rank."""
    from allotrace.trace.arrow.writer import write_trace
    from allotrace.trace.loading import load_trace

    trace, folder = load_trace(path), path.with_name("run")
    folder.mkdir()
    for rank in range(processes):
        trace.meta = replace(trace.meta, run="job", pid=rank + 1, settings={"RANK": str(rank)})
        write_trace(trace, folder / f"trace.{rank}.arrow")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the viewer on a large trace.")
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--events", default="10000000")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--streams", default="8")
    parser.add_argument("--live-blocks", default="10000")
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.began:
        measure(arguments.trace, arguments.began)
        return
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.trace or Path(folder, "large.arrow")
        if not arguments.trace:
            shape = ["--events", arguments.events, "--streams", arguments.streams]
            maker = Path(__file__).with_name("synthetic.py")
            subprocess.run([sys.executable, maker, path, *shape, "--live-blocks", arguments.live_blocks], check=True)
            path = as_run(path, arguments.processes) if arguments.processes > 1 else path
        subprocess.run([sys.executable, __file__, "--trace", path, "--began", str(time.time())], check=True)
        page, began = Path(folder, "report.html"), time.time()
        subprocess.run([sys.executable, "-m", "allotrace", "report", path, "-o", page], check=True, capture_output=True)
        print(f"the HTML report: {time.time() - began:.1f} s, {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
