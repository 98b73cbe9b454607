"""Correct: Triton kernels with masks, atomics, tables of pointers and tensor descriptors."""
# expect: nothing
# mode: kernels
import torch
import triton
import triton.language as tl
from kit import verdict


@triton.jit
def product(c, a, b, M, N, K, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total, inner = tl.zeros((TILE, TILE), tl.float32), tl.arange(0, TILE)
    for k in range(0, K, TILE):
        left = tl.load(a + rows[:, None] * K + k + inner, (rows[:, None] < M) & (k + inner[None, :] < K), 0)
        right = tl.load(b + (k + inner[:, None]) * N + columns, (k + inner[:, None] < K) & (columns[None, :] < N), 0)
        total += tl.dot(left, right)
    tl.store(c + rows[:, None] * N + columns, total, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit
def sum_all(total, table, SIZE: tl.constexpr):
    values = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.atomic_add(total, tl.sum(tl.load(values + tl.arange(0, SIZE))))


@triton.jit
def double(out, x, M, N, TILE: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [M, N], [N, 1], [TILE, TILE])
    target = tl.make_tensor_descriptor(out, [M, N], [N, 1], [TILE, TILE])
    target.store([tl.program_id(0) * TILE, 0], 2 * source.load([tl.program_id(0) * TILE, 0]))


a, b = torch.ones(70, 208, device="cuda", dtype=torch.half), torch.ones(208, 48, device="cuda", dtype=torch.half)
c = torch.empty(70, 48, device="cuda")
product[(3, 2)](c, a, b, 70, 48, 208, 32, num_stages=3)
parts, total = [torch.ones(256, device="cuda") for _ in range(600)], torch.zeros(1, device="cuda")
sum_all[(600,)](total, torch.tensor([part.data_ptr() for part in parts], device="cuda"), 256)
triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
x = torch.ones(128, 32, device="cuda")
doubled = torch.empty_like(x)
double[(4,)](doubled, x, 128, 32, 32)
verdict((c == 208).all() and total.item() == 600 * 256 and (doubled == 2).all())
