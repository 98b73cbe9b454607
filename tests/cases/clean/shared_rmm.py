"""Correct: PyTorch and CuPy take their memory from one RMM pool, through a stack of adaptors."""
# expect: nothing
import cupy as cp
import rmm
import torch
from kit import verdict
from rmm.allocators.cupy import rmm_cupy_allocator
from rmm.allocators.torch import rmm_torch_allocator

pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaAsyncMemoryResource(), 1 << 22, 1 << 30)
counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.BinningMemoryResource(pool, 10, 14))
rmm.mr.set_current_device_resource(counted)
torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
cp.cuda.set_allocator(rmm_cupy_allocator)
for size in range(16, 400, 24):
    tensor = torch.ones(size, size, device="cuda")
    total = cp.asarray(tensor @ tensor).sum()
verdict(total == size**3 and rmm.mr.get_current_device_resource() is counted)
