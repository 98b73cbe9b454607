"""Recording a Dask cluster.

with allotrace.dask.record(client, "traces"):
    result.compute()
"""

from importlib.util import find_spec

from allotrace.errors import UserError

if not find_spec("distributed"):
    raise UserError("this needs Dask's `distributed` package. Install it with: pip install 'allotrace[dask]'")

from allotrace.dask.recording import ClusterRecording

record = ClusterRecording

__all__ = ["record"]
