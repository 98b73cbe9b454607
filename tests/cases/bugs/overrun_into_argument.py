"""A kernel writes one row too many, and the pool has put its input just there."""
# expect: out-of-bounds
# mode: kernels
import cupy as cp
from kit import FIXED, verdict

spread = cp.RawKernel(r"""
extern "C" __global__ void spread(float* out, const float* rows, int width) {
    out[blockIdx.x * width + threadIdx.x] = rows[(15 - blockIdx.x % 8) * width + threadIdx.x];
}""", "spread")
cp.empty(1 << 20)  # so that both come from one slab
out, rows = cp.empty((16, 128), cp.float32), cp.ones((16, 128), cp.float32)
assert rows.data.ptr == out.data.ptr + out.nbytes
spread((16 if FIXED else 17,), (128,), (out, rows, cp.int32(128)))  # culprit
verdict((out == 1).all())
