"""A block goes back to CuPy's pinned pool while its upload is still queued."""
# expect: free-race
import cupy as cp
import cupyx
from kit import ANY, BYTES, FIXED, N, new_stream, rt, stall, verdict

stream, target = new_stream(), cp.empty(N, cp.float32)
staging = cupyx.zeros_pinned(N, cp.float32)
stall(stream)
rt.memcpyAsync(target.data.ptr, staging.ctypes.data, BYTES, ANY, stream.ptr)  # culprit
if FIXED:
    stream.synchronize()
del staging
cupyx.empty_pinned(N, cp.float32)[:] = 7
stream.synchronize()
verdict(not target.any())
