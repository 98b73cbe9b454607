"""What a stack shows of the work that PyTorch or one of NVIDIA's libraries was doing."""

import re
from enum import IntFlag, auto
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.names import Names
from allotrace.trace.stacks import Frame, Stacks


class Doing(IntFlag):
    FORWARD = auto()
    BACKWARD = auto()
    AUTOGRAD_THREAD = auto()
    OPTIMIZER = auto()
    BUILDING_MODEL = auto()
    BUILDING_OPTIMIZER = auto()
    GATHERING = auto()  # sharded parameters, for one layer's turn
    CHECKPOINT = auto()
    CROSS_ENTROPY = auto()
    MAKING_TENSOR = auto()
    COPYING = auto()
    CUDNN = auto()
    CUFFT = auto()


# Each is matched against "function@file". A snapshot has no class in a Python function's name.
_SIGNS: Final = {
    Doing.FORWARD: r"_call_impl@.*torch/nn/modules/module\.py",
    Doing.BACKWARD: r"torch::autograd::(?:Engine::|generated::)|^(?:_engine_run_backward|BackwardCFunction\.apply)@",
    Doing.AUTOGRAD_THREAD: r"torch::autograd::Engine::thread_init",
    Doing.OPTIMIZER: r"\bwrapper@.*torch/optim/optimizer\.py|\bstep@.*torch/amp/grad_scaler\.py",
    Doing.BUILDING_MODEL: r"\b(?:_apply|__init__)@.*torch/nn/modules/|__deepcopy__@.*torch/nn/parameter\.py",
    Doing.BUILDING_OPTIMIZER: r"\b(?:__init__|_init_group|load_state_dict)@.*torch/optim/",
    Doing.GATHERING: r"(?:unshard|all_gather)\w*@.*torch/distributed/(?:_composable/)?fsdp/",
    Doing.CHECKPOINT: r"@.*torch/utils/checkpoint\.py",
    Doing.CROSS_ENTROPY: r"^(?:cross_entropy|log_softmax)@.*torch/nn/functional\.py",
    Doing.MAKING_TENSOR: r"^at::detail::empty|^at::native::resize",
    Doing.COPYING: r"^at::native::(?:clone|contiguous|reshape|resize)",
    Doing.CUDNN: r"^at::native::.*(?:cudnn|run_conv_plan|allocate_workspace)",
    Doing.CUFFT: r"^at::native::.*_exec_fft",
}
_ANY_SIGN: Final = re.compile("torch|^at::")

_WORKSPACES: Final = {
    "cuBLAS": r"libcublas|CUDABlasHandle|CUDABlasLtWorkspace|setWorkspaceForHandle|at::cuda::.*getNewWorkspace",
    "cuDNN": r"libcudnn|run_conv_plan",
    "cuFFT": r"libcufft|^(?:_get_cufft_plan_nd|get_fft_plan)@",
    "cuSOLVER": r"libcusolver",
    "cuSPARSE": r"libcusparse",
    "cuRAND": r"libcurand",
    "NCCL": r"libnccl",
    "DDP's buckets": r"c10d::Reducer::initialize_buckets",
}
_WORKSPACE: Final = re.compile("|".join(f"({pattern})" for pattern in _WORKSPACES.values()))


def _spelled(frame: Frame) -> str:
    return f"{frame.function}@{frame.home}".replace("\\", "/")


def doings(stacks: Stacks) -> NDArray[np.uint16]:
    """Indexed by the `stack` column, NONE included."""
    signs = [(int(doing), re.compile(pattern)) for doing, pattern in _SIGNS.items()]
    of_frames = np.zeros(len(stacks.frames), np.uint16)
    for index, text in enumerate(map(_spelled, stacks.frames)):
        if _ANY_SIGN.search(text):
            of_frames[index] = sum(doing for doing, sign in signs if sign.search(text))
    found = np.zeros(len(stacks) + 1, np.uint16)
    if len(filled := np.flatnonzero(np.diff(stacks.offsets))):
        found[filled] = np.bitwise_or.reduceat(of_frames[stacks.members], stacks.offsets[filled])
    return found


def workspaces(stacks: Stacks) -> Names:
    """For each stack and then NONE, the library that allocates there for its own use."""
    doing = stacks.derived(doings)
    matches = map(_WORKSPACE.search, map(_spelled, stacks.frames))
    of_frames = np.array([*((match.lastindex or 0) if match else 0 for match in matches), 0], np.int32)
    codes, texts = of_frames[stacks.innermost(of_frames[:-1] > 0)], ["", *_WORKSPACES]
    # PyTorch gives cuDNN bare bytes, where a result is a tensor. For cuFFT it makes a new tensor, and resizes a result.
    codes[(codes == 0) & (doing & (Doing.CUDNN | Doing.MAKING_TENSOR) == Doing.CUDNN)] = texts.index("cuDNN")
    codes[(codes == 0) & (doing & (Doing.CUFFT | Doing.COPYING) == Doing.CUFFT)] = texts.index("cuFFT")
    return Names(codes, texts)
