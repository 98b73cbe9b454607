"""Record a GPU program's use of memory, prove its races, and replay it under another allocator.

with allotrace.record("step.arrow"), allotrace.mark("forward"):
    model(batch)
print(allotrace.open("step.arrow").report())
"""

# This module is imported in every traced program, so each name is loaded when it is first used.
_PUBLIC = {
    "__version__": ("version", "__version__"),
    "Finding": ("analysis", "Finding"),
    "TraceResourceAdaptor": ("recording.rmm_resource", "TraceResourceAdaptor"),
    "mark": ("hooks.marks", "mark"),
    "open": ("api", "OpenTrace"),
    "record": ("recording.session", "Recording"),
    "record_holders": ("hooks.facts.tasks", "record_holders"),
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from allotrace.analysis import Finding as Finding
    from allotrace.api import OpenTrace
    from allotrace.hooks.facts.tasks import record_holders as record_holders
    from allotrace.hooks.marks import mark as mark
    from allotrace.recording.rmm_resource import TraceResourceAdaptor as TraceResourceAdaptor
    from allotrace.recording.session import Recording
    from allotrace.version import __version__ as __version__

    open = OpenTrace
    record = Recording


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _PUBLIC:
        raise AttributeError(f"module 'allotrace' has no attribute {name!r}")
    module, attribute = _PUBLIC[name]
    return getattr(import_module(f"allotrace.{module}"), attribute)


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC})
