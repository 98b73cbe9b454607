"""Inside a graph, a kernel fills half of a temporary, and the next one sums all of it."""
# expect: uninitialized-read
# mode: kernels
import torch
from kit import FIXED, verdict


def step():
    padded = (torch.zeros if FIXED else torch.empty)(4096, device="cuda")  # culprit
    torch.mul(values, 2, out=padded[:2048])
    return padded.sum()


values = torch.ones(2048, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    total = step()
for _ in range(3):
    graph.replay()
verdict(total.item() == 4096)
