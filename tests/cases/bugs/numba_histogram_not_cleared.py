"""A histogram is counted into an array that nothing has set to zero."""
# expect: uninitialized-read
# mode: kernels
import numpy as np
from kit import FIXED, verdict

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda still wants this name, which NumPy 2.5 dropped
from numba import cuda  # noqa: E402


@cuda.jit(lineinfo=True)
def count(bins, values):
    i = cuda.grid(1)
    if i < values.size:
        cuda.atomic.add(bins, values[i], 1)


values = cuda.to_device(np.arange(4096, dtype=np.int32) % 64)
bins = cuda.to_device(np.zeros(64, np.int32)) if FIXED else cuda.device_array(64, np.int32)
count[16, 256](bins, values)  # culprit
verdict((bins.copy_to_host() == 64).all())
