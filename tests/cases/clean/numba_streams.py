"""Correct: Numba's kernels, pinned and mapped arrays, and queued frees, on two streams."""
# expect: nothing
import numpy as np

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda still wants this name, which NumPy 2.5 dropped
from numba import cuda  # noqa: E402


@cuda.jit
def scale(out, values, factor):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = values[i] * factor


streams = [cuda.stream() for _ in range(2)]
host, result = cuda.pinned_array((2, 4096), np.float32), cuda.pinned_array((2, 4096), np.float32)
host[:] = 1
for _ in range(15):
    for row, stream in enumerate(streams):
        values = cuda.to_device(host[row], stream)
        out = cuda.device_array_like(values, stream)
        scale[16, 256, stream](out, values, 3)
        out.copy_to_host(result[row], stream)
cuda.synchronize()
print("result: right" if (result == 3).all() else "result: WRONG")
