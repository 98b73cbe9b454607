"""The host reads a result before its download has landed."""
# expect: data-race
# mode: deep
import torch
from kit import FIXED, N, STALL_CYCLES, verdict

values = torch.full((N,), 3.0, device="cuda")
torch.cuda._sleep(STALL_CYCLES)
result = values.to("cpu", non_blocking=True)
if FIXED:
    torch.cuda.current_stream().synchronize()
first = float(result[0])  # culprit
torch.cuda.synchronize()
verdict(first == 3)
