"""A loader thread allocates pinned memory while the main thread captures in the global mode."""
# expect: invalid-capture
import threading

import torch
from kit import FIXED, N, rt, verdict


def load():
    rt.hostAlloc(N, 0)  # culprit


x = torch.zeros(N, device="cuda")
graph, loader = torch.cuda.CUDAGraph(), threading.Thread(target=load)
with torch.cuda.graph(graph, capture_error_mode="thread_local" if FIXED else "global"):
    x += 1
    loader.start()
    loader.join()
    x *= 2
graph.replay()
verdict((x.cpu() == 2).all())
