"""The part of allotrace that runs inside the traced program: its start-up hook and the allocator adaptors.

Everything here imports as little as it can, since the program pays for it.
"""
