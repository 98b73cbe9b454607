"""RMM's pool has grown to its maximum in two slabs, and cannot join their free ranges."""
# expect: out-of-memory
# cause: fragmentation
import sys

import rmm

MIB = 1 << 20

start = 1000 * MIB if "--fixed" in sys.argv else 400 * MIB
rmm.reinitialize(pool_allocator=True, initial_pool_size=start, maximum_pool_size=1000 * MIB)
kept, first = rmm.DeviceBuffer(size=16 * MIB), rmm.DeviceBuffer(size=384 * MIB)
second = rmm.DeviceBuffer(size=300 * MIB)
del first, second
third = rmm.DeviceBuffer(size=700 * MIB)  # culprit
print("result: right")
