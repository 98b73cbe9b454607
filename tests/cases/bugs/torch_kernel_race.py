"""A matrix product overwrites a tensor while a side stream's softmax reads it. Neither kernel says what it writes."""
# expect: data-race
# mode: deep
import torch
from kit import FIXED, STALL_CYCLES, verdict

side = torch.cuda.Stream()
factor, scores = torch.eye(256, device="cuda").add(1), torch.zeros(256, 256, device="cuda")
(factor @ factor).softmax(1)
torch.cuda.synchronize()
torch.cuda._sleep(STALL_CYCLES)
torch.mm(factor, factor, out=scores)
if FIXED:
    side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    weights = scores.softmax(1)  # culprit
torch.cuda.synchronize()
verdict(weights[0, 0] > weights[0, 1])
