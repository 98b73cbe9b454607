"""A side stream reads a tensor that the main stream is still computing."""
# expect: data-race
import torch
from kit import FIXED, N, STALL_CYCLES, verdict

side, values = torch.cuda.Stream(), torch.zeros(N, device="cuda")
torch.cuda.synchronize()
torch.cuda._sleep(STALL_CYCLES)
values += 1
if FIXED:
    side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    doubled = values * 2  # culprit
torch.cuda.synchronize()
verdict((doubled == 2).all())
