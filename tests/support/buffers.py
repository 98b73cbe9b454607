"""The start of a program whose `rmm` is a stand-in, with buffers that a walk of its objects can find."""

BUFFERS = """
import gc, itertools, types, weakref
import allotrace
from allotrace.hooks import native
from allotrace.hooks.facts import tasks
recorder, addresses = native.recorder(), itertools.count(1 << 40, 1 << 26)
pool = recorder.allotrace_pool(b"rmm", b"pool", 0)
class DeviceBuffer:
    __slots__ = ("ptr", "size", "__weakref__")
    def __init__(self, size):
        self.ptr, self.size = next(addresses), size
        recorder.allotrace_pool_alloc(pool, self.ptr, size, -1, 0)
    def __del__(self):
        recorder.allotrace_pool_free(pool, self.ptr, self.size, -1, 0)
sys.modules["rmm"] = rmm = types.ModuleType("rmm")
rmm.DeviceBuffer = DeviceBuffer
tasks.attach(rmm)
"""
