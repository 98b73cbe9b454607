"""Work is put on a stream that has been destroyed. The call may never return."""
# expect: invalid-handle
from kit import BYTES, FIXED, rt, verdict

block, stream = rt.malloc(BYTES), rt.streamCreate()
if not FIXED:
    rt.streamDestroy(stream)
rt.memsetAsync(block, 0, BYTES, stream)  # culprit
rt.free(block)
verdict(True)
