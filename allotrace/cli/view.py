"""`allotrace view`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._output import ForceOption, say_set_aside, set_aside_unless
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import open_run
from allotrace.errors import UserError, system_reason
from allotrace.output import Output


def view(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="TRACE", help="A trace, a folder of one run's traces, an RMM log or a PyTorch snapshot."
        ),
    ] = None,
    screenshot: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Save a picture of the window and exit. This needs no display."),
    ] = None,
    force: ForceOption = False,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Open a trace in the desktop viewer."""
    from importlib.util import find_spec

    if not (find_spec("PySide6") and find_spec("pyqtgraph")):
        raise UserError("the viewer needs PySide6 and pyqtgraph. Install them with: pip install 'allotrace[viewer]'")
    if (part := part_of(events, time, mark)) and not path:
        raise UserError("--events, --time and --mark need a TRACE.")
    if screenshot:
        if not path:
            raise UserError("--screenshot needs a TRACE to show.")
        if screenshot.suffix.lower() != ".png":
            raise UserError(f"a screenshot is a PNG image, so {screenshot} must end in .png.")
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    elif sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise UserError(
            "there is no display to open a window on. Add `--screenshot FILE.png` for a picture, connect with "
            "`ssh -X`, or copy the trace to your own machine: the viewer needs no GPU."
        )

    from allotrace.trace.journal.recovery import recover_for
    from allotrace.viewer.loading.preview import Reading

    # A killed run's trace may not exist until its journal has been recovered.
    try:
        if path and not os.path.exists(path):
            os.stat(recover_for(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {system_reason(error)}") from error
    inputs = open_run(path, ())[1] if path and screenshot else []
    # A large trace is read while Qt loads.
    reading = Reading(path, part) if path else None
    os.environ["PYQTGRAPH_QT_LIB"] = "PySide6"
    try:
        import PySide6.QtWidgets  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"Qt cannot load: {error}. On Debian or Ubuntu: apt install libegl1 libgl1 libglib2.0-0 libfontconfig1 "
            "libdbus-1-3 libxkbcommon0 libxkbcommon-x11-0 libxcb-cursor0 fonts-dejavu-core"
        ) from error
    from allotrace.viewer import app
    from allotrace.viewer.png import is_own_png

    if screenshot and reading:
        app.take_screenshot(reading, output := Output(screenshot, inputs, set_aside_unless(force), is_own=is_own_png))
        say_set_aside(output)
    else:
        app.show_window(reading)
