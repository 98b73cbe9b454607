"""Correct: a compiled model is trained. It must stay one graph, compiled once."""
# expect: nothing
import torch
from kit import print_roles, verdict
from torch import nn

layers = [nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(3)]
model = torch.compile(nn.Sequential(*layers).cuda(), fullgraph=True)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad(set_to_none=False)
    model(torch.randn(8192, 512, device="cuda")).square().mean().backward()
    optimizer.step()
print_roles(model, optimizer)
verdict(torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1)
