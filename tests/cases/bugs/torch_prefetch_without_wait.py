"""A batch is uploaded on a side stream, and used on the main one before it has arrived."""
# expect: data-race
import torch
from kit import FIXED, N, STALL_CYCLES, verdict

side, host = torch.cuda.Stream(), torch.ones(N).pin_memory()
with torch.cuda.stream(side):
    torch.cuda._sleep(STALL_CYCLES)
    batch = host.cuda(non_blocking=True)
if FIXED:
    torch.cuda.current_stream().wait_stream(side)
doubled = batch * 2  # culprit
torch.cuda.synchronize()
verdict((doubled == 2).all())
