"""A memset is given the number of floats, and not of bytes."""
# expect: uninitialized-read
from kit import BYTES, FIXED, N, download, rt, verdict

totals = rt.malloc(BYTES)
rt.memset(totals, 0, BYTES if FIXED else N)  # culprit
verdict(not download(totals).any())
rt.free(totals)
