"""Checks that PyTorch's objects lie as native/recorder/facts/torch_tensors.cpp expects, and reads tensors."""

import ctypes
import gc
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from allotrace.hooks.facts.inspection import entries, is_a
from allotrace.hooks.facts.recorder import recorder

OLDEST, NEWEST = (2, 9), (2, 14)
CPU, CUDA = 0, 1
_MARKER = 0x0A110_7ACE
_SEQUENCE_OFFSETS = (16, 24)
"""In a node that counts its own references, and in one that a shared_ptr holds."""


class Torch:
    """Use it under `quietly()`, so that no tensor subclass or mode is asked."""

    def __init__(self, torch: ModuleType, device_type: int = CUDA, maker: bytes = b"libtorch_cuda.so") -> None:
        if not OLDEST <= tuple(map(int, str(torch.__version__).split(".")[:2])) <= NEWEST:
            raise NotImplementedError("it takes PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST))
        self.tensor, self.parameter = torch._C.TensorBase, torch.nn.Parameter
        self.module, self.optimizer = torch.nn.Module, torch.optim.Optimizer
        self.python_node = torch._C._FunctionBase
        self.quietly = torch._C.DisableTorchFunction
        self.call_code: CodeType = self.module._wrapped_call_impl.__code__
        constants = self.optimizer.profile_hook_step.__code__.co_consts
        self.step_code = next(constant for constant in constants if isinstance(constant, CodeType))
        self._device_type = device_type
        with self.quietly(), torch.inference_mode(False), torch.enable_grad():
            sample = torch.empty(3, dtype=torch.float32, device="cpu", requires_grad=True)
            if (
                recorder().allotrace_tensor_address(sample._cdata, CPU) != sample.data_ptr()
                or recorder().allotrace_tensor_bytes(sample._cdata) != sample.nbytes
            ):
                raise NotImplementedError("this PyTorch lays its tensors out in another way")
            offset = _sequence_offset(sample.view(3).grad_fn)
        if not recorder().allotrace_describe_tensors(self.call_code, self.step_code, offset, device_type, maker):
            raise NotImplementedError("this PyTorch does not export autograd's state")
        recorder().allotrace_set_frame_evaluator(torch._C._dynamo.eval_frame.set_eval_frame)

    def get(self, tensor: object, attribute: str) -> Any:
        return getattr(self.tensor, attribute).__get__(tensor)

    def address(self, tensor: object) -> int:
        """Of its storage; 0 if that is not on a device."""
        return int(recorder().allotrace_tensor_address(self.get(tensor, "_cdata"), self._device_type))

    def size(self, tensor: object) -> int:
        return int(recorder().allotrace_tensor_bytes(self.get(tensor, "_cdata")))

    def node(self, tensor: object) -> Any:
        try:
            return self.get(tensor, "grad_fn")
        except RuntimeError:  # a view whose base was changed in place
            return None

    def gradient(self, tensor: object) -> Any:
        return self.get(tensor, "grad") if self.get(tensor, "is_leaf") else None

    def addresses(self, tensor: object, depth: int = 2) -> Iterator[int]:
        """A sharded or quantized tensor has no storage of its own, and wraps those that do."""
        if not is_a(tensor, self.tensor):
            return
        if address := self.address(tensor):
            yield address
        elif depth:
            for part in gc.get_referents(tensor):
                for inner in (part, *(value for _, value in entries(part))):
                    yield from self.addresses(inner, depth - 1)


def _sequence_offset(node: Any) -> int:
    """Where a node keeps its number; 0 if it is in no place that we know."""
    node._set_sequence_nr(_MARKER)
    address = ctypes.c_uint64.from_address(id(node) + object.__basicsize__).value
    return next((at for at in _SEQUENCE_OFFSETS if ctypes.c_uint64.from_address(address + at).value == _MARKER), 0)
