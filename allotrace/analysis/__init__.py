"""What a trace means: block lives, order, and the rules that turn them into findings."""

from allotrace.analysis.findings import Finding, Operation, Severity
from allotrace.analysis.study import Analysis

__all__ = ["Analysis", "Finding", "Operation", "Severity"]
