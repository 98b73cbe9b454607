"""What a trace means: block lives, order, and the rules that turn them into findings."""

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Operation, Severity

__all__ = ["Analysis", "Finding", "Operation", "Severity"]
