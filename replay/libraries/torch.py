"""PyTorch's caching allocator."""

import os
from collections.abc import Collection
from typing import Any

from allotrace.replay.libraries.base import Binding, RealAllocator, RecordedPool, lowest_limit, number
from allotrace.replay.spec import Spec
from allotrace.replay.torch_settings import recorded_options, setting_text

_DIRECT = {
    "cuda": ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),
    "async": ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
}


class TorchBinding(Binding):
    needs_handle_class = False

    def recorded(self, pool: RecordedPool) -> Spec:
        options = recorded_options(pool.settings)
        if pool.is_mapped is not None:
            options.pop("expandable", None)
            options |= {"expandable": 1} if pool.is_mapped else {}
        return Spec("torch", options, Spec("cuda"))

    def create(self, spec: Spec, limit: int | None) -> RealAllocator:
        return Torch(spec, lowest_limit(spec, limit))

    def construction(self, spec: Spec, variable: str, limit: int | None) -> list[str]:
        lines = ["import torch"]
        if setting := setting_text(spec.options):
            lines[:0] = _environment("PYTORCH_CUDA_ALLOC_CONF", setting)
        if (limit := lowest_limit(spec, limit)) is not None:
            fraction = f"min(1.0, ({number(limit)}) / torch.cuda.mem_get_info()[1])"
            lines.append(f"torch.cuda.set_per_process_memory_fraction({fraction})")
        return lines

    def adoption(self, spec: Spec, libraries: Collection[str]) -> list[str]:
        lines = self.construction(spec, "mr", None)
        return [line for line in lines if line != "import torch" or spec.limit] or [
            "# PyTorch's default: nothing to set"
        ]

    def equivalent(self, spec: Spec) -> list[str]:
        setting = _DIRECT.get(str(spec))
        return _environment(*setting) if setting else []

    def allocation(self, variable: str, block: str, size: str, stream: str) -> list[str]:
        return [f"{block} = torch.cuda.caching_allocator_alloc({size}, stream={stream})"]

    def release(self, variable: str, address: str, size: str, stream: str) -> str:
        return f"torch.cuda.caching_allocator_delete({address})"


def _environment(name: str, value: str) -> list[str]:
    return ["import os", f'os.environ["{name}"] = "{value}"  # before PyTorch starts']


class Torch:
    c_functions: tuple[Any, Any] | None = None

    def __init__(self, spec: Spec, limit: int | None) -> None:
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"):
            os.environ.pop(name, None)
        if setting := setting_text(spec.options):
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
        import torch

        self._cuda = torch.cuda
        torch.cuda.init()
        if limit is not None:
            # PyTorch multiplies back and truncates.
            torch.cuda.set_per_process_memory_fraction(min(1.0, (limit + 0.5) / torch.cuda.mem_get_info()[1]))
        # The public wrappers take several times as long as the allocator itself.
        self._allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self._delete = torch._C._cuda_cudaCachingAllocator_raw_delete

    def stream(self, handle: int) -> Any:
        return handle

    def allocate(self, size: int, stream: Any) -> int:
        try:
            return int(self._allocate(size, stream))
        except self._cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    def deallocate(self, address: int, size: int, stream: Any) -> None:
        self._delete(address)

    def trim(self) -> None:
        self._cuda.empty_cache()

    def limited_bytes(self) -> int:
        return int(self._cuda.memory_reserved())
