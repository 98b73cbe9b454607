"""Analyses a small trace in tiny windows, to compare with the analysis of the whole."""

from dataclasses import replace

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.analysis.windows.gather import gather_findings, gather_summary
from allotrace.analysis.windows.long_trace import LongTrace
from allotrace.report.text.summary import chart_columns, render_summary


class Pieces:
    """Stands in for a file of batches of `size` events."""

    def __init__(self, trace, size, first_number=0):
        self.trace, self.size = replace(trace, numbers=np.arange(len(trace)) + first_number), size

    def __len__(self):
        return len(self.trace)

    def pieces(self, start=0, stop=None):
        stop = len(self) if stop is None else min(stop, len(self))
        for first in range(start, stop, self.size):
            piece = self.trace.take(np.arange(first, min(first + self.size, stop)))
            piece.path = self.trace.path
            yield piece


def long_trace(trace, size):
    return LongTrace(Pieces(trace, size), size)


def findings_of(analysis):
    findings = [analysis.numbered(finding) for finding in analysis.findings]
    return [(finding.to_json(), finding.blocks, finding.missing_wait) for finding in findings], analysis.limits


def summary_of(analysis, at=None):
    summary = MemorySummary(analysis)
    return summary.to_json(at, ["stack", "shape", "stream"]), render_summary(summary, at=at).plain


def assert_same_findings(trace, size):
    assert findings_of(long_trace(trace, size).analyse(gather_findings)) == findings_of(Analysis(trace))


def summarized(trace, size):
    return long_trace(trace, size).analyse(lambda window: gather_summary(window, (chart_columns(100),)))


def assert_same_summary(trace, size, at=None):
    assert summary_of(summarized(trace, size), at) == summary_of(Analysis(trace), at)
