from importlib.util import find_spec

import pytest

from allotrace.analysis import Analysis

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("cudf"), reason="needs cuDF")]

JOB = """
    import cudf, numpy as np, rmm
    from rmm.mr import *
    rmm.mr.set_current_device_resource({resource})
    rows = np.arange(200_000)
    cudf.DataFrame(dict(key=rows % 1000, amount=rows % 7)).to_parquet("orders.parquet")
    cudf.DataFrame(dict(key=rows[:1000], region=(rows[:1000] % 5).astype(str))).to_csv("keys.csv", index=False)
    joined = cudf.read_parquet("orders.parquet").merge(cudf.read_csv("keys.csv"), on="key")
    joined.groupby("region").amount.sum().reset_index().to_orc("sums.orc")
    assert cudf.read_orc("sums.orc").amount.sum() == (rows % 7).sum()
"""
RESOURCES = {
    "cuda": "CudaMemoryResource()",
    "pool": "PoolMemoryResource(CudaMemoryResource(), 1 << 28)",
    "async": "CudaAsyncMemoryResource(initial_pool_size=1 << 28)",
}


@pytest.mark.parametrize(("kind", "mode"), [("cuda", "1"), ("pool", "1"), ("async", "1"), ("pool", "deep")])
def test_a_read_join_group_by_and_write_draw_no_alarm(program, kind, mode):
    analysis = Analysis(program.record(JOB.format(resource=RESOURCES[kind]), ALLOTRACE=mode))
    pools = {str(analysis.trace.meta.pools[pool]) for pool in set(analysis.blocks.pool.tolist())}
    assert {f"rmm {kind}", "cudf pinned"} <= pools
    assert [finding.message for finding in analysis.findings if finding.severity != "note"] == []
