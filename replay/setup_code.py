"""How each allocator is set up in its own library. Only names from here and numbers go into the code."""

from collections.abc import Collection
from typing import Final

from allotrace.replay.spec import Spec
from allotrace.units import GIB, MIB

_RMM: Final[dict[str, tuple[str, dict[str, str]]]] = {
    "cuda": ("CudaMemoryResource", {}),
    "managed": ("ManagedMemoryResource", {}),
    "async": ("CudaAsyncMemoryResource", {"initial": "initial_pool_size"}),
    "pool": ("PoolMemoryResource", {"initial": "initial_pool_size", "max": "maximum_pool_size"}),
    "arena": ("ArenaMemoryResource", {"size": "arena_size"}),
    "binning": ("BinningMemoryResource", {"min": "min_size_exponent", "max": "max_size_exponent"}),
    "fixed": ("FixedSizeMemoryResource", {"size": "block_size", "blocks": "blocks_to_preallocate"}),
    "prefetch": ("PrefetchResourceAdaptor", {}),
}


def rmm_constructor(spec: Spec) -> tuple[str, dict[str, int]]:
    """The class in `rmm.mr` for one link of a chain, and its keyword arguments."""
    name, keywords = _RMM[spec.name]
    values = {key: spec.options[key] for key in keywords if key in spec.options}
    if spec.name == "binning":
        values = {key: size.bit_length() - 1 for key, size in values.items()}
    return name, {keywords[key]: value for key, value in values.items()}


def torch_setting(spec: Spec) -> str:
    """The value of PYTORCH_CUDA_ALLOC_CONF."""
    if spec.options.get("expandable"):
        return "expandable_segments:True"
    return f"max_split_size_mb:{spec.options['max_split'] // MIB}" if "max_split" in spec.options else ""


def number(count: int) -> str:
    """`1536 << 20` for a whole number of MiB."""
    for unit, shift in ((GIB, 30), (MIB, 20)):
        if count and count % unit == 0:
            return f"{count // unit} << {shift}"
    return str(count)


def construction(spec: Spec, variable: str = "mr", limit: int | None = None) -> list[str]:
    """Python that sets the allocator up, with its imports. `limit` caps what it may take from CUDA."""
    cap = min((size for size in (limit, spec.options.get("max")) if size is not None), default=None)
    if spec.name == "torch":
        lines = ["import torch"]
        if setting := torch_setting(spec):
            lines[:0] = ["import os", f'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "{setting}"  # before PyTorch starts']
        fraction = f"min(1.0, ({number(cap or 0)}) / torch.cuda.mem_get_info()[1])"
        return lines + [f"torch.cuda.set_per_process_memory_fraction({fraction})"] * (cap is not None)
    if spec.name == "cupy":
        upstream = "cupy.cuda.malloc_managed" if spec.base == "managed" else ""
        lines = ["import cupy", f"{variable} = cupy.cuda.MemoryPool({upstream})"]
        return lines + [f"{variable}.set_limit(size={number(cap or 0)})"] * (cap is not None)
    lines = ["import rmm"]
    for link in reversed(list(spec)):
        name, keywords = rmm_constructor(link)
        arguments = [variable] * bool(link.upstream) + [f"{key}={number(value)}" for key, value in keywords.items()]
        lines.append(f"{variable} = rmm.mr.{name}({', '.join(arguments)})")
        if limit is not None and not link.upstream:
            lines.append(f"{variable} = rmm.mr.LimitingResourceAdaptor({variable}, {number(limit)})")
    return lines


def adoption(spec: Spec, libraries: Collection[str]) -> list[str]:
    """Python that makes a program use the allocator. `libraries` are those whose pools it has now."""
    lines = construction(spec)
    if spec.name in ("cupy", "torch") and spec.name not in libraries:
        return [f"# for comparison only: this program does not allocate through {spec.name}"]
    if spec.name == "torch":
        return lines if len(lines) > 1 else ["# PyTorch's default: nothing to set"]
    if spec.name == "cupy":
        return [*lines, "cupy.cuda.set_allocator(mr.malloc)"]
    lines.append("rmm.mr.set_current_device_resource(mr)")
    if "cupy" in libraries:
        lines += ["import cupy, rmm.allocators.cupy", "cupy.cuda.set_allocator(rmm.allocators.cupy.rmm_cupy_allocator)"]
    if "torch" in libraries:
        lines += [
            "import torch, rmm.allocators.torch",
            "torch.cuda.memory.change_current_allocator(rmm.allocators.torch.rmm_torch_allocator)",
        ]
    return lines
