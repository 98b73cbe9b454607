"""Two streams write bands of columns, and one column belongs to both."""
# expect: data-race
# mode: kernels
import cupy as cp
from kit import FIXED, new_stream, verdict

matrix = cp.zeros((500, 100), cp.float32)
cp.cuda.Device().synchronize()
with new_stream():
    matrix[:, 10 : 50 if FIXED else 51] += 1
with new_stream():
    matrix[:, 50:90] += 1  # culprit
cp.cuda.Device().synchronize()
verdict(matrix.max() == 1)
