"""Each row's score is picked from a matrix that a side stream is still scaling."""
# expect: data-race
import torch
from kit import FIXED, STALL_CYCLES, verdict

side, scores = torch.cuda.Stream(), torch.ones(512, 128, device="cuda")
targets = torch.randint(1, 128, (512, 1), device="cuda")
torch.cuda.synchronize()
with torch.cuda.stream(side):
    torch.cuda._sleep(STALL_CYCLES)
    scores *= 2
if FIXED:
    torch.cuda.current_stream().wait_stream(side)
picked = scores.gather(1, targets)  # culprit
torch.cuda.synchronize()
verdict((picked == 2).all())
