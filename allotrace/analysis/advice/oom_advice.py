"""What to do about a shortage, in the terms of the libraries concerned."""

from typing import Final

from allotrace.analysis.memory.oom_diagnosis import Cause, OomDiagnosis
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.libraries import RMM, Library, library_of_pool

SHARE_THE_CARD: Final = (
    "Give each process its own card with CUDA_VISIBLE_DEVICES. Or run fewer on this one, and cap each one's pool at "
    "its share."
)
_SPLIT: Final = "check how this size is worked out, or split the work into pieces"


def remedy(diagnosis: OomDiagnosis) -> str:
    library = library_of_pool(diagnosis.pool(diagnosis.requesting_pool))
    if diagnosis.device == HOST:
        return "Pin less host memory at a time: reuse a few staging buffers, and prefetch fewer batches."
    match diagnosis.cause:
        case Cause.FRAGMENTATION:
            return library.defragment
        case Cause.IDLE_POOL:
            return _for_idle_pool(diagnosis, library)
        case Cause.PENDING_FREES:
            return library.await_frees
        case Cause.OTHER_PROCESS:
            return (
                "Find the card's other users with nvidia-smi, and stop them or cap their pools. If they are your own "
                "workers, give each its own card with CUDA_VISIBLE_DEVICES."
            )
    return hold_less(diagnosis)


def hold_less(diagnosis: OomDiagnosis) -> str:
    """For when no waste is to blame."""
    library = library_of_pool(diagnosis.pool(diagnosis.requesting_pool))
    if diagnosis.exceeds_card:
        return f"{_SPLIT[0].upper()}{_SPLIT[1:]}."
    less = _SPLIT if diagnosis.is_outsized else f"free the biggest holders sooner; or {library.use_less}"
    if diagnosis.limiting_pool and (
        raise_limit := library_of_pool(diagnosis.pool(diagnosis.limiting_pool)).raise_limit
    ):
        return f"{raise_limit}. Otherwise {less}."
    return f"{'Ask for' if diagnosis.is_outsized else 'Hold'} less at once: {less}."


def _for_idle_pool(diagnosis: OomDiagnosis, requesting: Library) -> str:
    idlest = diagnosis.idlest
    in_driver = diagnosis.driver_cache - diagnosis.pending_in_driver
    most = max(diagnosis.idle.get(idlest, 0), diagnosis.kept_for_graphs, diagnosis.unwatched_pools, in_driver)
    if most == diagnosis.unwatched_pools:
        return "Set XLA_PYTHON_CLIENT_PREALLOCATE=false for JAX, or TF_FORCE_GPU_ALLOW_GROWTH=true for TensorFlow."
    if most == diagnosis.kept_for_graphs:
        return "Delete graphs that are not replayed, or let them share: torch.cuda.graph(g, pool=other.pool())."
    if most == in_driver:
        return "Lower the release threshold of the stream-ordered pool, or call cudaMemPoolTrimTo before this request."
    idle = library_of_pool(diagnosis.pool(idlest))
    release = idle.release
    if RMM in (idle, requesting) and (share := (requesting if idle is RMM else idle).use_rmm):
        return f"Let both libraries use one pool: {share}. Or {release}."
    return f"{release[0].upper()}{release[1:]}."
