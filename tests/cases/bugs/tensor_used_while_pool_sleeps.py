"""A tensor is read while its pool's memory is unmapped."""
# expect: use-after-free
# says: unmapped
import torch
from kit import FIXED, N, verdict
from sleeping_pool import pool, sleep, wake

with torch.cuda.use_mem_pool(pool):
    weights = torch.ones(N, device="cuda")
sleep()
if FIXED:
    wake()
doubled = weights * 2  # culprit
verdict((doubled.cpu() == 2).all())
del weights
