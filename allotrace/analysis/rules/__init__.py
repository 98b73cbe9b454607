"""The rules. Every public module here has a `find(analysis)` that yields findings."""

import pkgutil
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from allotrace.analysis.findings.finding import Finding, Severity

if TYPE_CHECKING:
    from allotrace.analysis.analysis import Analysis


def run_rules(analysis: "Analysis") -> list[Finding]:
    folded: dict[object, Finding] = {}
    # These two need much room for a moment, and no order, so they go before the tables of accesses are made.
    names = {module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")}
    for name in sorted(names, key=lambda name: (name not in ("invalid_free", "leak"), name)):
        for finding in import_module(f"{__name__}.{name}").find(analysis):
            # The first two operations are the bug; later ones are context, which differs between its repeats.
            sites = tuple(analysis.sites.key(int(analysis.events.stack[op.event])) for op in finding.ops[:2])
            key = (finding.kind, finding.cause, sites)
            if earlier := folded.get(key):
                worse = earlier if earlier.severity.is_at_least(finding.severity) else finding
                finding = replace(worse, count=earlier.count + finding.count)
            folded[key] = finding
    return sorted(folded.values(), key=lambda f: (list(Severity).index(f.severity), [op.event for op in f.ops]))
