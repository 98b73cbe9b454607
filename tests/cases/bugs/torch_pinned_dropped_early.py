"""A pinned tensor is dropped while a raw copy, which PyTorch knows nothing of, still reads it."""
# expect: free-race
import torch
from kit import ANY, BYTES, FIXED, N, new_stream, rt, stall, verdict

stream, target = new_stream(), torch.empty(N, device="cuda")
staging = torch.ones(N).pin_memory()
stall(stream)
rt.memcpyAsync(target.data_ptr(), staging.data_ptr(), BYTES, ANY, stream.ptr)  # culprit
if FIXED:
    stream.synchronize()
del staging
tenant = torch.zeros(N).pin_memory()
stream.synchronize()
verdict((target == 1).all())
