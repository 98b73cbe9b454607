"""Short names for kernels. PyTorch runs most operations through a few generic ones, which say nothing by name."""

import re
from functools import lru_cache
from typing import Final

from allotrace.analysis.model.call_sites import without_signature

_GENERIC: Final = re.compile(r"at::native::.*(?:elementwise_\w*kernel\w*|reduce_kernel|multi_tensor_apply_kernel)$")
_OPERATION: Final = re.compile(
    r"\bCUDAFunctor(?:OnSelf|OnOther)?_(\w+)"
    r"|\b(?:launch_|direct_)?(\w+?)(?:_kernel\w*|_cuda\w*|CUDAKernelImpl|_functor|Functor\w*|Ops)\b"
    r"|\bstd::(plus|minus|multiplies|divides)\b|\blaunch_(\w+)\(|\bat::native::([A-Z][a-z]+)<"
)
_WRAPPERS: Final = re.compile(
    r"(?:[AB]?Unary|Binary|Ternary|Pointwise)(?:Op\w*)?|gpu\w*|opmath\w*|.*elementwise.*|reduce"
)
# These libraries put their version and architectures in the names of their namespaces.
_VERSIONED: Final = re.compile(r"\b(cub|thrust)::(?:(?:CUB|THRUST)_\w+::)?(?:detail::(?:[a-z_]+::)*)?")
_STANDARD: Final = {"plus": "add", "minus": "sub", "multiplies": "mul", "divides": "div"}


@lru_cache(1 << 12)
def kernel_name(label: str) -> str:
    """The operation of a generic kernel, such as `add`. Any other is named without its types and parameters."""
    name = without_signature(_VERSIONED.sub(r"\1::", label))
    if _GENERIC.fullmatch(name):
        for match in _OPERATION.finditer(label.partition("<")[2][:4000]):
            if not _WRAPPERS.fullmatch(word := match[match.lastindex or 0]):
                return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", _STANDARD.get(word, word)).lower()
    return name or "a kernel"
