"""Two halves are joined while a side stream is still computing the second."""
# expect: data-race
import torch
from kit import FIXED, N, STALL_CYCLES, verdict

side, halves = torch.cuda.Stream(), [torch.zeros(N, device="cuda") for _ in range(2)]
torch.cuda.synchronize()
halves[0] += 1
with torch.cuda.stream(side):
    torch.cuda._sleep(STALL_CYCLES)
    halves[1] += 1
if FIXED:
    torch.cuda.current_stream().wait_stream(side)
joined = torch.cat(halves)  # culprit
torch.cuda.synchronize()
verdict((joined == 1).all())
