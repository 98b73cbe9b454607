"""Stages batches on the GPU with RMM. It has two bugs, and nearly always prints the right answer."""

import numpy as np
import rmm
from cuda.bindings import runtime as cuda
from rmm.pylibrmm.stream import DEFAULT_STREAM

BATCHES, BATCH_BYTES = 8, 1 << 20
ANY = cuda.cudaMemcpyKind.cudaMemcpyDefault


def main() -> None:
    gather, download = (cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking)[1] for _ in range(2))
    table = rmm.DeviceBuffer(size=BATCHES * BATCH_BYTES)
    for index in range(BATCHES):
        batch = rmm.DeviceBuffer.to_device(np.full(BATCH_BYTES, index, np.uint8))
        DEFAULT_STREAM.synchronize()
        cuda.cudaMemcpyAsync(table.ptr + index * BATCH_BYTES, batch.ptr, BATCH_BYTES, ANY, gather)
        del batch  # safe only while the allocator is cudaFree, which waits for the device

    result = np.zeros((BATCHES, BATCH_BYTES), np.uint8)
    cuda.cudaMemsetAsync(table.ptr, 255, BATCH_BYTES, gather)
    cuda.cudaMemcpyAsync(result.ctypes.data, table.ptr, table.size, ANY, download)  # does not wait for `gather`
    cuda.cudaDeviceSynchronize()
    print("result:", "right" if result[:, 0].tolist() == [255, *range(1, BATCHES)] else "wrong")


if __name__ == "__main__":
    main()
