"""A kernel follows an uploaded table to a block that has been freed."""
# expect: use-after-free
import cupy as cp
from kit import FIXED, verdict

fill_all = cp.RawKernel('extern "C" __global__ void fill_all(float** t) { t[blockIdx.x][threadIdx.x] = 1; }', "fill_all")
columns = [cp.zeros(256, cp.float32) for _ in range(3)]
table = cp.array([column.data.ptr for column in columns], cp.uint64)
if not FIXED:
    del columns[1]
tenant = cp.zeros(256, cp.float32)
fill_all((3,), (256,), (table,))  # culprit
verdict(not tenant.any())
