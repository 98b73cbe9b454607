"""Correct: cuFFT, cuSOLVER, cuBLAS, cuSPARSE, cuRAND and Thrust through CuPy, on streams and in threads."""
# expect: nothing
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import cupyx.scipy.sparse
import numpy as np
from kit import new_stream, verdict


def work(seed):
    with new_stream() as stream:
        matrix = cp.asarray(np.random.default_rng(seed).random((192, 192)))
        for size in (64, 97, 192):
            part = matrix[:size, :size]
            right = cp.allclose(cp.fft.ifft2(cp.fft.fft2(part)).real, part)
            right &= cp.allclose(part @ cp.linalg.inv(part), cp.eye(size), atol=1e-6)
            cp.linalg.svd(part), cp.linalg.eigh(part + part.T), cp.linalg.qr(part)
            cp.linalg.solve(cp.stack([part] * 3), cp.ones((3, size, 1)))
            cupyx.scipy.sparse.csr_matrix(part) @ cp.sort(cp.random.RandomState(seed).rand(size))
        stream.synchronize()
        return bool(right)


with ThreadPoolExecutor(2) as threads:
    verdict(all([work(0), *threads.map(work, range(1, 5))]))
