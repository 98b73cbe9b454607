"""A list of managed nodes leads to a pool block that has been freed."""
# expect: use-after-free
# mode: deep
import ctypes

import cupy as cp
import numpy as np
from kit import FIXED, rt, verdict

visit = cp.RawKernel(r"""
struct Node { Node* next; float* values; };
extern "C" __global__ void visit(Node* head) { head->next->values[0] = 1; }
""", "visit")
values = cp.zeros(256, cp.float32)
head, tail = rt.mallocManaged(16), rt.mallocManaged(16)
(ctypes.c_uint64 * 2).from_address(head)[:] = [tail, 0]
(ctypes.c_uint64 * 2).from_address(tail)[:] = [0, values.data.ptr]
if not FIXED:
    del values
visit((1,), (1,), (np.uint64(head),))  # culprit
rt.deviceSynchronize()
verdict(True)
rt.free(head)
rt.free(tail)
