"""`pytest --allotrace`: records each test, and fails the one in which a finding arose.

pytest loads this in every run, so nothing else of ours is imported until the option is given.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("allotrace")
    group.addoption("--allotrace", action="store_true", help="Record each test, and fail it on a GPU memory finding.")
    group.addoption("--allotrace-fail-on", metavar="SEVERITY", help="error, warning (the default), note or never.")
    group.addoption("--allotrace-dir", metavar="FOLDER", type=Path, help="Where to keep the traces of failed tests.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_allotrace: do not record this test under --allotrace")
    if config.getoption("allotrace"):
        config.pluginmanager.register(Checker(config), "allotrace-checker")


class Checker:
    """One recording covers a test's setup and its call, so that its fixtures' blocks are known."""

    def __init__(self, config: pytest.Config) -> None:
        from allotrace.analysis.findings.suppressions import load_policy
        from allotrace.errors import UserError
        from allotrace.recording.session import Recording

        try:
            self._policy = load_policy(fail_on=config.getoption("allotrace_fail_on"), start=config.rootpath)
        except UserError as error:
            raise pytest.UsageError(str(error)) from error
        self._scratch = Path(tempfile.mkdtemp(prefix="allotrace-"))
        self._kept = (config.getoption("allotrace_dir") or self._scratch).absolute()
        self._recording = Recording(self._scratch / "test.arrow")
        self._suppressed = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if not item.get_closest_marker("no_allotrace"):
            self._recording.start()
        return (yield)

    # Innermost, so that xfail sees our failure as it would the test's own.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        text = self._check(item) if call.when == "call" or call.excinfo else ""
        if text and not call.excinfo:
            call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when).excinfo
        elif text:
            item.add_report_section(call.when, "allotrace", text)
        return (yield)

    def _check(self, item: pytest.Item) -> str:
        from allotrace.analysis import Analysis
        from allotrace.output import IfExists, Output
        from allotrace.report.text.findings import render_report
        from allotrace.trace.loading import load_trace

        self._recording.stop()
        if not (path := self._recording.path).exists():
            return ""
        analysis = Analysis(load_trace(path))
        findings, suppressed = self._policy.apply(analysis.findings)
        self._suppressed += suppressed
        if not (failing := [finding for finding in findings if self._policy.fails(finding)]):
            path.unlink()
            return ""
        name = re.sub(r"[^\w.-]+", "_", item.name)[:100] + "-" + hashlib.sha256(item.nodeid.encode()).hexdigest()[:8]
        self._kept.mkdir(parents=True, exist_ok=True)
        kept = Output(self._kept / f"{name}.arrow", [path], IfExists.SET_ASIDE)
        with path.open("rb") as source, kept.open() as target:
            shutil.copyfileobj(source, target)
        path.unlink()
        earlier = f"\nThat of an earlier failure is now {kept.earlier}" if kept.earlier else ""
        return f"{render_report(failing, suppressed=suppressed).plain}\nThe trace is {kept.path}{earlier}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._suppressed:
            terminalreporter.write_line(f"allotrace: {self._suppressed:,} suppressed")

    def pytest_unconfigure(self) -> None:
        self._recording.stop()
        self._recording.path.unlink(missing_ok=True)
        if not any(self._scratch.iterdir()):
            self._scratch.rmdir()
