"""Two launches of one kernel write slices that overlap."""
# expect: data-race
# mode: deep
from kit import BYTES, FIXED, N, download, fill, new_stream, rt, stall, verdict

first, second, table = new_stream(), new_stream(), rt.malloc(BYTES)
stall(first)
fill(table, 1, first, N // 2 if FIXED else 3 * N // 4)
fill(table + BYTES // 2, 2, second, N // 2)  # culprit
verdict((download(table)[N // 2 :] == 2).all())
rt.free(table)
