"""Blocks that belong to a library, or to a pool that we cannot see into."""

import re

import numpy as np

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.call_sites import Sites, library_of
from allotrace.analysis.model.libraries import library_named
from allotrace.trace.events import Mask
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.stacks import Stacks
from allotrace.trace.trace import Trace

UNCHECKED = "were not checked: allotrace cannot see inside"
_ADAPTOR_FAILED = re.compile(r"cannot see inside the (?!pinned)[a-z ]+ of (torch|cupy|rmm) ")
_GRAPHS = (Op.CAPTURE_BEGIN, Op.GRAPH_INSTANTIATE)
_POOLS = re.compile(r"/(?:xla_cuda_plugin|libjax|jaxlib/|libtensorflow|_pywrap_tensorflow|libonnxruntime|libc10_cuda)")
_TORCH, _RMM = re.compile("/libc10_cuda"), re.compile(r"/(?:lib)?rmm[/.]")
# A generator's state for a graph is set on the capturing stream and again at each replay, with no wait in between.
_PRIVATE_STATE = re.compile(r"^at::CUDAGeneratorState::|^(?:CUDAGraph\.)?capture_begin$")
VENDORS = re.compile(
    r"/lib(?:cublas|cudnn|cudss|cufft|cufile|curand|cusolver|cusparse|cutensor|nccl|nvinfer|nvshmem|uc[tps])"
)


class OpaqueBlocks:
    """A library divides such a block as it likes, and may order its uses through flags, so checks would guess."""

    def __init__(self, trace: Trace, blocks: Blocks, sites: Sites) -> None:
        stacks, signs, past = blocks.stack, trace.stacks.derived(_signs), blocks.past
        is_direct = (blocks.pool == 0) & ~blocks.is_slab

        def shows(pattern: re.Pattern[str]) -> Mask:
            return signs[pattern].take(stacks) if signs[pattern].any() else np.zeros(len(blocks), bool)

        def made_by(pattern: re.Pattern[str]) -> Mask:
            return np.asarray(is_direct & shows(pattern))

        # With PyTorch's async backend, each of these calls is one tensor.
        by_unseen_pool = made_by(_POOLS) & ~(blocks.has(Flag.ASYNC) & made_by(_TORCH))
        if "rmm" in _failed_adaptors(trace.meta):
            by_unseen_pool |= made_by(_RMM)
        by_vendor = made_by(VENDORS)
        self.is_opaque: Mask = blocks.is_slab | by_unseen_pool | by_vendor | shows(_PRIVATE_STATE)
        callers = np.unique(sites.caller[stacks[by_unseen_pool & ~by_vendor]]).tolist()
        libraries = {*past.before("unseen pools", []), *(library_of(trace.stacks.frames[each]) for each in callers)}
        self.unseen_pools: list[str] = past.leave("unseen pools", sorted(libraries))
        """The libraries whose pools have no adaptor."""

        self.in_graph_pool: Mask = blocks.has(Flag.GRAPH_POOL)
        """A graph's private pool keeps its memory whatever is freed, and frameworks go on using it."""
        if (is_marked := trace.events.has(Flag.GRAPH_POOL)).any():
            self.in_graph_pool |= is_marked.take(blocks.free) & (blocks.free != NONE)  # captured into since
        self.has_graphs = past.tally("graphs", len(trace.events.where(*_GRAPHS))) > 0
        """In the windows so far."""
        # Released recorders set the flag in every private pool. With no graph, none of them is a graph's.
        is_flagged = past.highest_ever("graph pools", self.in_graph_pool, blocks.alloc).any()
        if past.tally("blocks of graph pools", is_flagged) and not past.is_ever("graphs", self.has_graphs):
            self.in_graph_pool = self.in_graph_pool & (not (trace.meta.ordered and trace.meta.from_start))


def _signs(stacks: Stacks) -> dict[re.Pattern[str], Mask]:
    """For each stack and then NONE, whether any frame has the pattern."""
    modules, functions = [frame.module for frame in stacks.frames], [frame.function for frame in stacks.frames]
    searches = dict.fromkeys((_POOLS, _TORCH, _RMM, VENDORS), modules) | {_PRIVATE_STATE: functions}
    return {
        pattern: stacks.innermost(np.array([bool(pattern.search(text)) for text in texts], bool)) >= 0
        for pattern, texts in searches.items()
    }


def _failed_adaptors(meta: Meta) -> list[str]:
    return [match[1] for notice in meta.notices if (match := _ADAPTOR_FAILED.match(notice))]


def unchecked_pools(meta: Meta, libraries: list[str]) -> list[str]:
    """A sentence for each of these libraries, and for each whose adaptor said that it could not attach."""
    names = (*libraries, *_failed_adaptors(meta))
    titles = (f"{library_named(name).title or name} {meta.versions.get(name, '')}" for name in names)
    return [
        f"The tensors of {title.strip()} {UNCHECKED} its pool, so their races, bounds and leaks are missed."
        for title in dict.fromkeys(titles)
    ]
