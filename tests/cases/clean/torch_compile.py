"""Correct: torch.compile, with Triton kernels and with CUDA graph trees that share one private pool."""
# expect: nothing
import os

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
compiled = torch.compile(model, mode="reduce-overhead")
for _ in range(10):
    loss = compiled(torch.randn(64, 256, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("result: right" if loss.isfinite() else "result: WRONG")
