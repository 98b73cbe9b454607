"""A captured step reads a value back to the host, which waits for the stream."""
# expect: invalid-capture
import torch
from kit import FIXED, N, verdict

x = torch.ones(N, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    total = x.sum()
    x /= total if FIXED else total.item()  # culprit
graph.replay()
verdict(x.sum().item() == 1)
