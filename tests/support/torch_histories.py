"""Small PyTorch snapshots, written step by step."""

from allotrace.trace.importers.torch_snapshot import snapshot_to_trace
from allotrace.units import MIB


class History:
    """What is `old` is in the final state and not among the entries."""

    def __init__(self):
        self._segments, self._live, self._entries, self._next = [], {}, [], 1 << 40

    def log(self, action, **fields):
        frames = [{"filename": "/app/train.py", "line": 1, "name": "step"}]
        self._entries.append({"action": action, "stream": 0, "frames": frames, **fields})

    def segment(self, size, old=False, pool=(0, 0)):
        address, self._next = self._next, self._next + size + 2 * MIB
        self._segments.append({"address": address, "total_size": size, "segment_pool_id": pool})
        if not old:
            self.log("segment_alloc", addr=address, size=size)
        return address

    def alloc(self, address, size, old=False):
        self._live[address] = size
        if not old:
            self.log("alloc", addr=address, size=size)
        return address

    def tensor(self, size):
        return self.alloc(self.segment(max(size, 2 * MIB)), size)

    def free(self, address):
        size = self._live.pop(address)
        for action in ("free_requested", "free_completed"):
            self.log(action, addr=address, size=size)

    def trace(self, **more):
        for segment in self._segments:
            inside = [at for at in self._live if 0 <= at - segment["address"] < segment["total_size"]]
            segment["blocks"] = [{"address": at, "size": self._live[at], "state": "active_allocated"} for at in inside]
        return snapshot_to_trace({"segments": self._segments, "device_traces": [self._entries], **more}, MIB)


def starts_mid_run():
    """Ten old segments of 100 MiB are each pinned by 2 MiB."""
    history = History()
    for _ in range(10):
        history.alloc(history.segment(100 * MIB, old=True), 2 * MIB, old=True)
    history.log("oom", size=200 * MIB, device_free=50 * MIB)
    return history


def lost_in_gaps():
    """9,000 MiB live and 1,000 asked for, in a room of 10,200."""
    history = History()
    for _ in range(10):
        history.free(address := history.tensor(940 * MIB))
        history.alloc(address, 900 * MIB)
    history.log("oom", size=1000 * MIB, device_free=800 * MIB)
    return history


def full_card():
    """900 MiB live and 200 asked for, in a room of 1,000."""
    history = History()
    history.tensor(900 * MIB)
    history.log("oom", size=200 * MIB, device_free=100 * MIB)
    return history
