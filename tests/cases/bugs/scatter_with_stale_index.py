"""An index from a larger table sends one store far past the end, into an array that the kernel was never given."""
# expect: out-of-bounds
# mode: kernels
import cupy as cp
from kit import FIXED, verdict

put = cp.RawKernel(r"""
extern "C" __global__ void put(float* table, const int* at) { table[at[threadIdx.x]] = -1; }""", "put")
cp.empty(1 << 20)  # so that all come from one slab
table, spare, weights = (cp.ones(4096, cp.float32) for _ in range(3))
at = cp.asarray([1, 7, 99, 4000 if FIXED else 9000], cp.int32)
put((1,), (4,), (table, at))  # culprit
verdict((weights == 1).all())
