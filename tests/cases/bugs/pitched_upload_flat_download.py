"""Rows are uploaded with a pitch and downloaded without one."""
# expect: uninitialized-read
import numpy as np
from kit import ANY, FIXED, rt, verdict

rows = np.ones((16, 100), np.float32)
table, back = rt.malloc(16 * 512), np.empty_like(rows)
rt.memcpy2D(table, 512, rows.ctypes.data, 400, 400, 16, ANY)
if FIXED:
    rt.memcpy2D(back.ctypes.data, 400, table, 512, 400, 16, ANY)
else:
    rt.memcpy(back.ctypes.data, table, back.nbytes, ANY)  # culprit
verdict((back == 1).all())
rt.free(table)
