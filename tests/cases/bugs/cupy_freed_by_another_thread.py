"""A worker thread drops an array that another stream still reads."""
# expect: free-race
import threading

import cupy as cp
from kit import FIXED, N, new_stream, stall, verdict

owner, reader = new_stream(), new_stream()
with owner:
    held = [cp.ones(N, cp.float32)]
reader.wait_event(owner.record())
stall(reader)
with reader:
    result = held[0] * 2  # culprit
if FIXED:
    owner.wait_event(reader.record())
thread = threading.Thread(target=held.clear)
thread.start()
thread.join()
with owner:
    tenant = cp.full(N, 7, cp.float32)
cp.cuda.Device().synchronize()
verdict((result == 2).all())
