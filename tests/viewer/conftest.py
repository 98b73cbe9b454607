import gc
import importlib.util

import pytest
from paths import ROOT

from allotrace.trace.arrow.writer import write_trace


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """Whatever a test or a command that it runs does, the user's real settings are out of reach."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("ALLOTRACE_SOURCE_ROOT", "")  # the window sets it, and this puts it back


@pytest.fixture
def qt():
    for module in ("PySide6.QtWidgets", "pyqtgraph"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            pytest.skip(
                f"Qt cannot load ({error}); install the viewer extra and the libraries in docs/start/install.md"
            )


@pytest.fixture
def new_viewer(qt, qtbot, tmp_path):
    """Makes windows that share one settings file."""
    from PySide6.QtCore import QEvent, QSettings
    from PySide6.QtWidgets import QApplication

    from allotrace.viewer.window import Window

    from .driver import Driver

    # As in the real program: a collection on a job's thread would destroy Qt objects there.
    gc.disable()
    gc.collect()
    gc.freeze()  # so that the window's own collections walk only what this test has made
    QApplication.setStyle("Fusion")
    windows = []

    def make(roomy=False):
        windows.append(Window(QSettings(str(tmp_path / "viewer.ini"), QSettings.Format.IniFormat)))
        if roomy:
            windows[-1].resize(1600, 950)
            windows[-1].reset_layout()
        return Driver(windows[-1], qtbot, tmp_path)

    yield make
    while windows:
        windows[-1].close()
        windows.pop().deleteLater()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    gc.collect()
    gc.enable()


@pytest.fixture
def viewer(new_viewer):
    return new_viewer(roomy=True)


@pytest.fixture(scope="session")
def training_trace():
    spec = importlib.util.spec_from_file_location("synthetic", ROOT / "benchmarks/synthetic.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.training_trace


@pytest.fixture(scope="session")
def training(training_trace, tmp_path_factory):
    """A file of 200,000 events: too many for the address map to paint at once."""
    path = tmp_path_factory.mktemp("traces") / "training.arrow"
    write_trace(training_trace(200_000, streams=3, live_blocks=30), path)
    return path
