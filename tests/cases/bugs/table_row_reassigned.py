"""The scheduler gives a table's row to a new request while the forward stream still reads it (after sglang 18746)."""
# expect: data-race
# mode: kernels
import torch
from kit import FIXED, STALL_CYCLES, verdict

schedule, forward = torch.cuda.current_stream(), torch.cuda.Stream()
table = torch.zeros(64, 1024, dtype=torch.int32, device="cuda")
row = torch.tensor([3], device="cuda")
old, new = (torch.full((1, 256), page, dtype=torch.int32, device="cuda") for page in (1, 2))
for _ in range(2):  # The first step loads the kernels, which hides the race.
    table[row, :256] = old
    forward.wait_stream(schedule)
    with torch.cuda.stream(forward):
        torch.cuda._sleep(STALL_CYCLES)
        pages = table[row, :256]
    if FIXED:
        schedule.wait_stream(forward)
    table[row, :256] = new  # culprit
    torch.cuda.synchronize()
verdict((pages.cpu() == 1).all())
