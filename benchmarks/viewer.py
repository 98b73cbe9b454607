"""Times the viewer on a large trace: the first picture, the frame rate at every zoom level, and the memory it takes.

    python benchmarks/viewer.py                  # 10 million made-up events
    python benchmarks/viewer.py --trace my.arrow --size 3840x2160 --only window
    python benchmarks/viewer.py --processes 256 --events 20000    # a run's folder, with that many events in each

It draws on the display if there is one, and off screen otherwise. Times count from the start of a new Python process
that takes the same steps as `allotrace view`. A frame is one move of the view and the repaint of the whole window.
Frames are timed as soon as there is a picture, while the trace is still being checked, as the last column shows.
Last, it times `allotrace report` on the same input.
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


def memory() -> float:
    """The most that has been resident so far, in GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20)


def measure(path: Path, began: float, size: list[int]) -> None:
    import allotrace.cli  # noqa: F401
    from allotrace.viewer.loading.preview import Reading

    reading = Reading(path)
    from PySide6.QtWidgets import QApplication

    from allotrace.viewer.app import run_until, start_qt
    from allotrace.viewer.window import Window

    start_qt()
    window = Window()
    window.resize(*size)
    window.reset_layout()
    session, background = window.session, window.session.background
    session.loader.open(reading)
    window.show()

    def reach(what: str, ready) -> None:
        run_until(lambda: ready() or not background.is_running())
        QApplication.processEvents()
        print(f"{what:32}{time.time() - began:6.2f} s ({time.process_time():6.2f} s of CPU) {memory():5.2f} GiB")

    reach("window", lambda: True)
    reach("first picture", lambda: window.plots.memory.live.any())
    reach("the whole run drawn", lambda: not session.parts.is_head and not background.is_running("outline"))
    reach("the peak's blocks", lambda: session.parts.holdings and not background.is_running("part"))
    if session.run.overview:
        window.bar.processes.overlay.setChecked(True)
    print(f"\n{session.range_events[1]:,} events, window {window.width()}x{window.height()}")
    measure_moves(session)
    print()
    reach("findings", lambda: not background.is_running())
    assert not session.parts.stopped, session.parts.stopped
    print(f"\npeak resident memory {memory():.2f} GiB")


def measure_moves(session) -> None:
    """Each zoom level is tried at another place, so that a long trace must load it. Pans go one way, across parts."""
    from PySide6.QtWidgets import QApplication

    from allotrace.viewer.app import run_until

    detailed = []  # a pan that outruns the loading is drawn from the outline, which is quicker

    def frame(move, *arguments) -> float:
        start = time.perf_counter()
        move(*arguments)
        QApplication.processEvents()
        detailed.append(session.is_loaded(session.view))
        return time.perf_counter() - start

    def wait(*purposes: str) -> float:
        return frame(run_until, lambda: not session.background.is_running(*purposes))

    print("events in view  loaded after  pan, fps  zoom, fps  95th pct  CPU a frame  sharp after  detailed  checking")
    low, high = session.parts.axis.whole
    length = (high - low) * 0.98
    for level in range(40):
        middle = low + (high - low) * (0.6 - 0.03 * level)
        loading = frame(session.set_view, middle - length / 2, middle + length / 2) + wait("part")
        wait("map of all", "map of view")
        start, stop = session.parts.axis.events_between(*session.view)
        cpu = time.thread_time()
        pans = [frame(session.pan, 0.01 if level else 0.01 * (-1) ** k) for k in range(FRAMES)]
        zooms = [frame(session.zoom, 0.9 ** (-1) ** (k // 4)) for k in range(FRAMES)]
        cpu = (time.thread_time() - cpu) / (2 * FRAMES)  # other load on the machine hardly changes this
        share = statistics.mean(detailed[-2 * FRAMES :])
        settling = wait("part", "map of all", "map of view")
        slow = statistics.quantiles(pans + zooms, n=20)[-1]
        rates = f"{FRAMES / sum(pans):9.0f} {FRAMES / sum(zooms):10.0f}"
        times = f"{slow * 1e3:6.0f} ms {cpu * 1e3:9.1f} ms {settling * 1e3:9.0f} ms"
        checking = "yes" if session.background.is_running("check") else "no"
        print(f"{stop - start:14,} {loading * 1e3:10.0f} ms {rates} {times} {share:9.0%} {checking:>9}")
        if stop - start < 10 or length < session.parts.axis.shortest:
            break
        length /= 4


def measure_report(path: Path, page: Path) -> None:
    began = time.time()
    command = subprocess.Popen(
        [sys.executable, "-m", "allotrace", "report", path, "-o", page], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(command.pid, 0)
    assert not status, "the report failed"
    cost = f"{time.time() - began:.1f} s, {usage.ru_maxrss / (1 << 20):.2f} GiB"
    print(f"the HTML report: {cost}, a page of {page.stat().st_size / 1e6:.2f} MB")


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
    parser.add_argument("--size", default="1600x1000", help="the window's")
    parser.add_argument("--only", choices=("window", "report"))
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.began:
        measure(arguments.trace, arguments.began, [int(side) for side in arguments.size.split("x")])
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
        if arguments.only != "report":
            options = ["--trace", path, "--size", arguments.size, "--began", str(time.time())]
            subprocess.run([sys.executable, __file__, *options], check=True)
        if arguments.only != "window":
            measure_report(path, Path(folder, "report.html"))


if __name__ == "__main__":
    main()
