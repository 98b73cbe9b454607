"""Correct, in the ways that a deep recording could spoil or misread."""
# expect: nothing
# mode: deep
import faulthandler
import tempfile

import cupy as cp
import cupyx
import numpy as np
from kit import N, new_stream, stall, verdict

faulthandler.enable()
streams = [new_stream(), new_stream()]
columns = cp.RawKernel(r"""
extern "C" __global__ void columns(float* table, int parity, float value) {
    table[2 * (blockIdx.x * blockDim.x + threadIdx.x) + parity] = value;
}""", "columns")
halves = cp.RawKernel(r"""
extern "C" __global__ void halves(float* table, const float* shared, int offset) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int k = 0; k < 2000; ++k) ((volatile float*)table)[offset + i] = shared[i] + offset;
}""", "halves")

# Interleaved columns, and halves by offset, are written at the same time from shared weights.
table, other, weights = cp.empty(N, cp.float32), cp.empty(N, cp.float32), cp.ones(N, cp.float32)
cp.cuda.Device().synchronize()
for index, stream in enumerate(streams):
    columns((N // 512,), (256,), (table, np.int32(index), np.float32(index + 1)), stream=stream)
    halves((N // 512,), (256,), (other, weights, np.int32(index * N // 2)), stream=stream)
cp.cuda.Device().synchronize()
right = table.get().sum() == 1.5 * N and other[-1] == N // 2 + 1

# A block from a busy stream's pool is filled at once on another stream: a late fill of ours would overwrite it.
stall(streams[0])
with streams[0]:
    fresh = cp.empty(3 * N, cp.float32)
with streams[1]:
    fresh.fill(5)
cp.cuda.Device().synchronize()
right &= (fresh.get() == 5).all()

# A file is read straight into one part of a pinned buffer while the part beside it, on the same page, is uploaded.
staging = cupyx.zeros_pinned((2, 10_000), np.uint8)
arrived = cp.empty((6, 10_000), cp.uint8)
with tempfile.TemporaryFile(buffering=0) as file:
    file.write(np.repeat(np.arange(6, dtype=np.uint8), 10_000).tobytes())
    file.seek(0)
    for step in range(6):
        streams[step % 2].synchronize()
        file.readinto(staging[step % 2])
        stall(streams[step % 2])
        arrived[step].set(staging[step % 2], streams[step % 2])
cp.cuda.Device().synchronize()
verdict(right and (arrived.get() == np.arange(6)[:, None]).all())
