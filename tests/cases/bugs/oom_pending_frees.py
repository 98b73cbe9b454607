"""A stream-ordered free has not yet run when the program asks for the memory again."""
# expect: out-of-memory
# cause: pending-frees
# alone: yes
import sys

import cupy as cp
import numpy as np

rt, stream = cp.cuda.runtime, cp.cuda.Stream(non_blocking=True)
spin = cp.RawKernel(r"""
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}""", "spin")
most = rt.memGetInfo()[0] // 10 * 6
first = rt.mallocAsync(most, stream.ptr)
spin((1,), (1,), (np.int64(3_000_000_000),), stream=stream)
rt.freeAsync(first, stream.ptr)
if "--fixed" in sys.argv:
    stream.synchronize()
second = rt.malloc(most)  # culprit
rt.free(second)
print("result: right")
