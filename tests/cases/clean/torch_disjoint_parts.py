"""Two streams work on different parts of the same tensors, through lists, `cat` and indices, and never wait."""
# expect: nothing
import torch
from kit import N, verdict

one, other = torch.cuda.Stream(), torch.cuda.Stream()
bucket, joined = torch.zeros(8 * N, device="cuda"), torch.zeros(4 * N, device="cuda")
cache = torch.zeros(1024, 64, device="cuda", dtype=torch.bfloat16)
matrix = torch.zeros(1024, 64, device="cuda")
rows, ones = torch.arange(1024, device="cuda"), torch.ones(512, 64, device="cuda")
low, columns = ones.bfloat16(), torch.arange(64, device="cuda").repeat(1024, 1)
torch.cuda.synchronize()

# Each stream's kernels leave stale addresses in the tables of the other's, which have fewer tensors or more.
views = bucket.chunk(8)
for stream, own, half in ((one, views[:6], joined[: 2 * N]), (other, views[6:], joined[2 * N :])):
    with torch.cuda.stream(stream):
        torch._foreach_add_(own, 1)
        torch._foreach_norm(own)
        torch.cat(own[:2], out=half)

with torch.cuda.stream(one):
    cache[:512] += 1
    matrix.scatter_(1, columns[:, 0::2], 1.0)
with torch.cuda.stream(other):
    cache[rows[512:]] = low
    cache.index_copy_(0, rows[512:], low)
    cache.gather(0, rows[512:, None])
    matrix.scatter_(1, columns[:, 1::2], 1.0)

# A tensor that only a stale entry points at is freed, and its bytes are used again.
with torch.cuda.stream(one):
    temporaries = [torch.zeros(N, device="cuda") for _ in range(8)]
    torch._foreach_mul_(temporaries, 2)
with torch.cuda.stream(other):
    torch._foreach_mul_(views[6:], 1)
with torch.cuda.stream(one):
    del temporaries
    tenant = torch.ones(N, device="cuda")
torch.cuda.synchronize()
verdict(all((tensor == 1).all() for tensor in (bucket, joined, cache, matrix, tenant)))
