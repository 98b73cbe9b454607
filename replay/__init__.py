"""Runs a trace again under another allocator.

result = replay(load_trace("trace.arrow"), "pool,max=8GiB")
"""

from allotrace.replay.replayer import Replayer, replay
from allotrace.replay.result import Result
from allotrace.replay.spec import Spec, parse_spec

__all__ = ["Replayer", "Result", "Spec", "parse_spec", "replay"]
