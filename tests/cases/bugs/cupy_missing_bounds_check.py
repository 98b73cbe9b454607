"""The grid is rounded up, and the kernel does not stop at the array's end."""
# expect: out-of-bounds
# mode: kernels
# says: thread
import cupy as cp
from kit import FIXED, verdict

square = cp.RawKernel(r"""
extern "C" __global__ void square(float* out, const float* in, int n, bool checks) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (!checks || i < n) out[i] = in[i % n] * in[i % n];
}""", "square", options=("-lineinfo",))
values = cp.full(1000, 3, cp.float32)
out = cp.empty_like(values)
square((4,), (256,), (out, values, cp.int32(1000), cp.bool_(FIXED)))  # culprit
verdict((out == 9).all())
