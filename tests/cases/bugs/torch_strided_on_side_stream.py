"""A tensor is dropped while a side stream's strided copy still reads it."""
# expect: free-race
import torch
from kit import FIXED, STALL_CYCLES, verdict

side = torch.cuda.Stream()
data = torch.ones(256, 256, device="cuda")
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    torch.cuda._sleep(STALL_CYCLES)
    result = data[8:, ::2].t().contiguous()  # culprit
if FIXED:
    data.record_stream(side)
del data
tenant = torch.full((256, 256), 7.0, device="cuda")
torch.cuda.synchronize()
verdict((result == 1).all())
