"""The backend that runs real allocators. Only the child process imports CUDA."""

from allotrace.replay.gpu.confirm import confirm_races
from allotrace.replay.gpu.detect import Card, find_card, missing_library
from allotrace.replay.gpu.supervisor import Job

__all__ = ["Card", "Job", "confirm_races", "find_card", "missing_library"]
