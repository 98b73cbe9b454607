"""Reads all the traces of a run. There is no Qt here."""

from dataclasses import replace
from functools import partial

from allotrace.multiprocess.executor import map_run
from allotrace.multiprocess.merge_findings import run_findings
from allotrace.multiprocess.process_summary import gather_process, summarize_trace
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.replay.remedies import findings_with_remedies
from allotrace.report.run_overview import RunOverview
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.discovery import Run


def survey(run: Run, progress: Progress) -> RunOverview:
    done, problems = map_run(
        run,
        partial(summarize_trace, findings=True, find=findings_with_remedies),
        progress=progress,
        gather=partial(gather_process, findings=True),
    )
    whole = RunSummary([replace(each, name=process.name) for process, each in done], problems)
    return RunOverview(whole, run_findings(whole))
