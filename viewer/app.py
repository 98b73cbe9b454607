"""Starts Qt and runs the window."""

import gc
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QLibraryInfo, QSettings, QTimer, QtMsgType, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from allotrace.errors import UserError
from allotrace.output import Output
from allotrace.signals import unwinding_on_stop
from allotrace.viewer.loading.preview import Reading
from allotrace.viewer.missing_libraries import why_no_window
from allotrace.viewer.png import render_png
from allotrace.viewer.start import Start
from allotrace.viewer.window import Window


def start_qt() -> QApplication:
    messages: list[str] = []

    def listen(kind: QtMsgType, _: object, message: str) -> None:
        messages.append(" ".join(message.split()))
        # Qt aborts as soon as this returns, so no exception could carry the message out.
        if kind == QtMsgType.QtFatalMsg:
            plugins = Path(QLibraryInfo.path(QLibraryInfo.LibraryPath.PluginsPath), "platforms")
            print(
                f"allotrace: the window cannot be opened: {why_no_window(messages, plugins)} "
                "`allotrace view TRACE --screenshot FILE.png` needs no display.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(2)

    before = qInstallMessageHandler(listen)
    application = QApplication(["allotrace"])
    qInstallMessageHandler(before)
    application.setStyle("Fusion")  # the one style that obeys a palette everywhere

    # NumPy gives the interpreter up in most calls, and with a job running each would wait 5 ms to get it back.
    sys.setswitchinterval(0.0002)
    # Qt objects must die on this thread, so the collector must never run on a job's.
    gc.disable()
    gc.freeze()
    collector = QTimer(application, interval=1000)
    seconds = itertools.count(1)
    collector.timeout.connect(lambda: gc.collect(0 if next(seconds) % 30 else 2))
    collector.start()
    return application


def run_until(done: Callable[[], object]) -> None:
    while True:
        QApplication.processEvents()
        if done():
            return
        time.sleep(0.002)


def show_window(reading: Reading | None, start: Start) -> None:
    application = start_qt()
    window = Window(QSettings("allotrace", "viewer"))
    refusals: list[str] = []
    window.session.loader.refused.connect(refusals.append)
    if reading:
        window.session.loader.open(reading)
    steps, waiting = start.steps(window, is_picture=False), QTimer(window, interval=20)

    def step() -> None:
        try:
            if not window.session.background.is_running():
                next(steps)
        except StopIteration:
            waiting.stop()
        except UserError as error:
            window.complain("That cannot be shown.", str(error))

    waiting.timeout.connect(step)
    waiting.start()
    window.show()
    # Qt would swallow an exception from a handler. Python runs the handler by the collector's next tick at the latest.
    with unwinding_on_stop(application.exit):
        application.exec()
    if reading and refusals and not window.session.parts:
        raise UserError(refusals[0])
    if threading.active_count() > 1:
        # Python's shutdown would unload libraries under a job that is still in one of them.
        os._exit(0)


def take_screenshot(reading: Reading, output: Output, start: Start) -> None:
    """Saves the window once it has loaded. No settings are used."""
    reading.whole.thread.join()
    trace = reading.whole.result()
    start_qt()
    qInstallMessageHandler(lambda *_: None)  # the offscreen platform remarks on each thing that it does not support
    window = Window()
    session = window.session

    def wait_for_jobs() -> None:
        stopped = threading.Event()
        with unwinding_on_stop(stopped.set):
            for _ in range(2):  # the last job's result may queue a signal, which may start another job
                run_until(lambda: stopped.is_set() or not session.background.is_running())

    window.show()
    session.loader.start(trace, reading)
    wait_for_jobs()
    assert session.parts
    if session.parts.stopped:
        raise UserError(session.parts.stopped)
    for _ in start.steps(window, is_picture=True):
        wait_for_jobs()
    output.write(render_png(window, sealed=True))
    window.close()
