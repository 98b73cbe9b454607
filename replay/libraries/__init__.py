"""The libraries whose allocators a replay can run. Each is imported only in the process that talks to CUDA."""

from typing import Final

from allotrace.replay.libraries.base import Binding
from allotrace.replay.libraries.cupy import CuPyBinding
from allotrace.replay.libraries.rmm import RmmBinding
from allotrace.replay.libraries.torch import TorchBinding
from allotrace.replay.spec import Spec

BINDINGS: Final[dict[str, Binding]] = {"rmm": RmmBinding(), "cupy": CuPyBinding(), "torch": TorchBinding()}


def binding_of(spec: Spec) -> Binding:
    return BINDINGS[spec.pool.library]
