"""An optimizer steps on a side stream, which does not wait for the gradients to be clipped."""
# expect: data-race
import torch
from kit import FIXED, N, STALL_CYCLES, verdict

side, weights = torch.cuda.Stream(), [torch.zeros(N, device="cuda", requires_grad=True) for _ in range(3)]
optimizer = torch.optim.SGD(weights, lr=1.0, foreach=True)
for weight in weights:
    weight.grad = torch.full_like(weight, 8.0)
torch.cuda.synchronize()
torch.cuda._sleep(STALL_CYCLES)
torch.nn.utils.clip_grad_value_(weights, 1.0, foreach=True)
if FIXED:
    side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    optimizer.step()  # culprit
torch.cuda.synchronize()
verdict(all((weight == -1).all() for weight in weights))
