"""A decoding step is captured once, and is replayed until its position has left the cache."""
# expect: out-of-bounds
# mode: kernels
import torch
import triton
import triton.language as tl
from kit import FIXED, verdict


@triton.jit
def append(cache, key, position, WIDTH: tl.constexpr):
    lanes = tl.arange(0, WIDTH)
    tl.store(cache + tl.load(position) * WIDTH + lanes, tl.load(key + lanes))


def step():
    append[(1,)](cache, key * 2, position, 128)
    position.add_(1)


cache, weights = torch.zeros(8, 128, device="cuda"), torch.ones(8, 128, device="cuda")
key, position = torch.ones(128, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
step()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    step()
for _ in range(7 if FIXED else 9):
    graph.replay()  # culprit
verdict((cache == 2).all() and (weights == 1).all())
