"""A small array settles in a large chunk of CuPy's pool, which then cannot be given back."""
# expect: out-of-memory
# cause: fragmentation
import sys

import cupy

MIB = 1 << 20

cupy.get_default_memory_pool().set_limit(size=1000 * MIB)
big = cupy.empty(600 * MIB, "uint8")
del big
if "--fixed" in sys.argv:
    cupy.get_default_memory_pool().free_all_blocks()
small = cupy.empty(16 * MIB, "uint8")
bigger = cupy.empty(700 * MIB, "uint8")  # culprit
print("result: right")
