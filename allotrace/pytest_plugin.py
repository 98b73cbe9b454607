"""`pytest --allotrace`: records each test, and fails the one in which a finding arose.

pytest loads this in every run, so nothing else of ours is imported until the option is given.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Final

import pytest

if TYPE_CHECKING:
    from allotrace.analysis import Analysis

PEAK_MARKER: Final = "allotrace_max_peak"
_BODY: Final = "the test's body"
"""The range that is marked around a test with a limit, so that its fixtures' blocks can be told from its own."""
_MAX_PEAK: Final = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("allotrace")
    group.addoption("--allotrace", action="store_true", help="Record each test, and fail it on a GPU memory finding.")
    group.addoption(
        "--allotrace-kernels", action="store_true", help="As --allotrace, and also watch kernels' loads and stores."
    )
    group.addoption("--allotrace-fail-on", metavar="SEVERITY", help="error, warning (the default), note or never.")
    group.addoption(
        "--allotrace-fail-on-unchecked",
        action="store_true",
        help="Also fail a test whose tensors lie in a pool that allotrace cannot see inside.",
    )
    group.addoption("--allotrace-dir", metavar="FOLDER", type=Path, help="Where to keep the traces of failed tests.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Kernels can be watched only if the first recording comes before CUDA, which a conftest.py may start."""
    if early_config.known_args_namespace.allotrace_kernels:
        from allotrace.recording.session import Recording

        with tempfile.TemporaryDirectory() as folder:
            Recording(Path(folder, "first.arrow"), kernels=True).start().stop()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_allotrace: do not record this test under --allotrace")
    config.addinivalue_line(
        "markers", f"{PEAK_MARKER}(size): under --allotrace, fail if the test's own GPU memory exceeds this, as '1GiB'"
    )
    if config.getoption("allotrace") or config.getoption("allotrace_kernels"):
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
        self._recording = Recording(self._scratch / "test.arrow", kernels=config.getoption("allotrace_kernels"))
        self._fails_on_unchecked: bool = config.getoption("allotrace_fail_on_unchecked")
        self._unchecked: dict[str, None] = {}
        self._suppressed = 0
        self._unused: list[str] | None = None
        """The suppressions that have matched nothing so far; None until a test has been checked."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if item.get_closest_marker("no_allotrace"):
            return (yield)
        self._recording.start()
        yield
        if marker := item.get_closest_marker(PEAK_MARKER):
            item.stash[_MAX_PEAK] = _size_of(marker)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        from allotrace.hooks.marks import mark

        with mark(_BODY) if _MAX_PEAK in item.stash else nullcontext():
            return (yield)

    # Innermost, so that xfail sees our failure as it would the test's own.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        analysis = self._stop() if call.when == "call" or call.excinfo else None
        text = self._check(item, analysis) if analysis else ""
        if text and not call.excinfo:
            call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when).excinfo
        elif text:
            item.add_report_section(call.when, "allotrace", text)
        report = yield
        if analysis:
            # On the report, since under pytest-xdist only that reaches the process that prints the summary.
            vars(report).update(
                allotrace_suppressed=self._policy.apply(analysis.findings)[1],
                allotrace_unused=[str(rule) for rule in self._policy.unused(analysis.findings)],
                allotrace_unchecked=analysis.unchecked_pools,
            )
        return report

    def _stop(self) -> "Analysis | None":
        from allotrace.analysis import Analysis
        from allotrace.trace.loading import load_trace

        self._recording.stop()
        return Analysis(load_trace(self._recording.path)) if self._recording.path.exists() else None

    def _check(self, item: pytest.Item, analysis: "Analysis") -> str:
        """Why the test fails, if it does."""
        from allotrace.replay.remedies import findings_with_remedies
        from allotrace.report.text.findings import render_report

        findings, suppressed = self._policy.apply(findings_with_remedies(analysis))
        failing = [finding for finding in findings if self._policy.fails(finding)]
        unchecked = analysis.unchecked_pools
        is_failed = failing or (unchecked and self._fails_on_unchecked)
        reasons = [render_report(failing, unchecked, suppressed).plain] if is_failed else []
        if _MAX_PEAK in item.stash:
            reasons += _over_the_limit(analysis, item.stash[_MAX_PEAK])
        if reasons:
            reasons.append(self._keep_trace(item))
        self._recording.path.unlink()
        return "\n".join(reasons)

    def _keep_trace(self, item: pytest.Item) -> str:
        from allotrace.output import IfExists, Output

        name = re.sub(r"[^\w.-]+", "_", item.name)[:100] + "-" + hashlib.sha256(item.nodeid.encode()).hexdigest()[:8]
        self._kept.mkdir(parents=True, exist_ok=True)
        kept = Output(self._kept / f"{name}.arrow", [self._recording.path], IfExists.SET_ASIDE)
        with self._recording.path.open("rb") as source, kept.open() as target:
            shutil.copyfileobj(source, target)
        earlier = f"\nThat of an earlier failure is now {kept.earlier}" if kept.earlier else ""
        return f"The trace is {kept.path}{earlier}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (unused := getattr(report, "allotrace_unused", None)) is not None:
            self._suppressed += report.allotrace_suppressed
            self._unchecked |= dict.fromkeys(report.allotrace_unchecked)
            self._unused = [rule for rule in unused if self._unused is None or rule in self._unused]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        from allotrace.terminal import printable

        for sentence in self._unchecked:
            terminalreporter.write_line(printable(f"allotrace: {sentence}"), yellow=True)
        if self._suppressed:
            terminalreporter.write_line(f"allotrace: {self._suppressed:,} suppressed")
        for rule in self._unused or ():
            terminalreporter.write_line(
                printable(f"allotrace: this suppression matches no finding of these tests: {rule}")
            )

    def pytest_unconfigure(self) -> None:
        self._recording.stop()
        self._recording.path.unlink(missing_ok=True)
        if not any(self._scratch.iterdir()):
            self._scratch.rmdir()


def _size_of(marker: pytest.Mark) -> int:
    from allotrace.errors import UserError
    from allotrace.units import parse_bytes

    sizes = [*marker.args, *marker.kwargs.values()]
    try:
        if len(sizes) == 1 and marker.kwargs.keys() <= {"size"}:
            return parse_bytes(str(sizes[0]))
        problem = "it takes one size, such as '256MiB'."
    except UserError as error:
        problem = str(error)
    pytest.fail(f"@pytest.mark.{PEAK_MARKER}: {problem}", pytrace=False)


def _over_the_limit(analysis: "Analysis", limit: int) -> list[str]:
    """Only the body's own blocks count. A shared fixture's would fall to whichever test happened to run first."""
    from allotrace.multiprocess.peaks import limit_later_blocks
    from allotrace.terminal import printable

    marks = analysis.accounts.marks
    began = next((int(marks.begin[mark]) for mark in range(len(marks)) if marks.name(mark) == _BODY), 0)
    budget = limit_later_blocks(analysis, began, limit)
    lines = budget.lines() if budget.is_exceeded else []
    if not analysis.trace.meta.complete:
        lines = [*lines, "The peak cannot be told, since the recording lost events."]
    return list(map(printable, lines))
