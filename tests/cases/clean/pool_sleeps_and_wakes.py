"""A pool's slabs are saved, unmapped, mapped again and restored while its tensors live (as in vLLM's sleep mode)."""
# expect: nothing
import torch
from kit import N, verdict
from sleeping_pool import pool, sleep, wake

with torch.cuda.use_mem_pool(pool):
    scratch, weights, cache = (torch.ones(size, device="cuda") for size in (N, N, 64 * N))
del scratch
total = torch.zeros(N, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    total += weights
for _ in range(2):
    sleep()
    wake()
    graph.replay()
    total += cache[:N]
verdict((total.cpu() == 4).all() and (weights.cpu() == 1).all())
del weights, cache
