"""A Dask job in which each of 16 workers runs out of GPU memory; with --skew, only one does.

The workers share one card, and each has an RMM pool of at most 256 MiB.
"""

import sys

import cupy
import rmm
from distributed import Client, LocalCluster, wait
from rmm.allocators.cupy import rmm_cupy_allocator

import allotrace.dask

WORKERS, ROWS = 16, 1 << 21


def make_pool():
    rmm.reinitialize(pool_allocator=True, initial_pool_size=256 << 20, maximum_pool_size=256 << 20)
    cupy.cuda.set_allocator(rmm_cupy_allocator)


def load(rows):
    return cupy.arange(rows, dtype="int64")


def join(keys):
    matches = cupy.tile(keys, 10)
    prices = matches * 0.25
    return float(prices.sum())


if __name__ == "__main__":
    sizes = [ROWS // 4 if "--skew" in sys.argv and worker != 11 else ROWS for worker in range(WORKERS)]
    cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, memory_limit=0, dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        client.run(make_pool)
        with allotrace.dask.record(client, "traces"):
            parts = [client.submit(load, rows, workers=[i], pure=False) for i, rows in enumerate(sizes)]
            totals = [client.submit(join, part, workers=[i]) for i, part in enumerate(parts)]
            wait(totals)
        print(sum(total.status == "error" for total in totals), "tasks failed")
