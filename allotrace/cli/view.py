"""`allotrace view`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Final

import typer

from allotrace.cli._output import ForceOption, say_set_aside, set_aside_unless
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import open_run
from allotrace.cli._sources import SourceRootOption
from allotrace.errors import UserError, system_reason
from allotrace.output import Output

PANES: Final = (
    "summary",
    "findings",
    "what-if",
    "details",
    "events",
    "groups",
    "flame-graph",
    "live-blocks",
    "run",
    "compare",
    "bottom-up",
)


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
    finding: Annotated[
        str | None, typer.Option(metavar="N|KIND", help="Show this finding: its place in `check`, from 1, or its kind.")
    ] = None,
    pane: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Bring a pane to the front: {', '.join(PANES)}.")
    ] = None,
    by: Annotated[
        str | None, typer.Option("--by", metavar="WHAT", help="Colour and group by role, module, site or stream.")
    ] = None,
    compare: Annotated[
        Path | None, typer.Option(metavar="BEFORE", help="Show an earlier trace or run beside this one.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep up with a program that is still running.")] = False,
    source_root: SourceRootOption = None,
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
    if (finding or compare) and not path:
        raise UserError("--finding and --compare need a TRACE.")
    if follow and (not path or part or screenshot):
        raise UserError("--follow needs a TRACE, and goes with none of --events, --time, --mark and --screenshot.")
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.analysis.memory.bands import GROUPINGS

    for option, value, known in (("--pane", pane, PANES), ("--by", by, GROUPINGS)):
        if value is not None and value not in known:
            raise UserError(f"{option} is {value!r}, and must be one of {', '.join(known)}.")
    policy = load_policy(()) if finding else None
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
    inputs = [file for run in (path, compare) if run and screenshot for file in open_run(run, ())[1]]
    # A large trace is read while Qt loads.
    reading = Reading(path, part, follow) if path else None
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
    from allotrace.viewer.start import Start

    start = Start(finding or "", policy, pane or "", by or "", compare)
    if screenshot and reading:
        output = Output(screenshot, inputs, set_aside_unless(force), is_own=is_own_png)
        app.take_screenshot(reading, output, start)
        say_set_aside(output)
    else:
        app.show_window(reading, start)
