"""Checks what the recorder assumes of PyTorch, RMM and CUPTI against their wheels. It needs no GPU.

    pip download --no-deps --dest wheels torch==2.16.0 rmm-cu12==25.4.0 nvidia-cuda-cupti-cu12==12.8.90
    python tools/check_wheels.py wheels/*.whl

Prints a line for each wheel, with each assumption that fails, and then exits with 1.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

import cuda_calls

from allotrace.analysis.access.kernel_signatures import FOREACH_FUNCTORS, knows_torch_layouts
from allotrace.hooks.adaptors import rmm, torch

Checks = Iterator[tuple[str, bool]]


def text(wheel: ZipFile, *endings: str) -> str:
    return "".join(wheel.read(name).decode(errors="replace") for name in wheel.namelist() if name.endswith(endings))


def code(wheel: ZipFile, *endings: str) -> str:
    """C++ without its comments, and with single spaces."""
    return " ".join(re.sub(r"//.*|/\*[\s\S]*?\*/", "", text(wheel, *endings)).split())


def symbols(wheel: ZipFile, library: str, *options: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = wheel.extract(f"torch/lib/{library}", folder)
        return subprocess.run(["nm", "-j", *options, path], capture_output=True, text=True).stdout.split()


def check_torch(wheel: ZipFile, version: str) -> Checks:
    exported = symbols(wheel, "libc10_cuda.so", "-D", "--defined-only")
    imported = symbols(wheel, "libc10_cuda.so", "-D", "--undefined-only")
    report, report_failure, *getters = (name.decode() for name in torch.PUBLIC_HOOKS)
    yield "the allocator and its stream are exported", {torch.ALLOCATOR, *getters} <= set(exported)
    yield "the allocator reports to the profiler", {report, report_failure} <= set(imported)
    attach = torch.ATTACH.decode()
    yield "a tracker can be attached", any(name.startswith(attach) for name in symbols(wheel, "libc10_cuda.so"))
    yield "calls can wait for CUDA's start", "def _lazy_call(" in text(wheel, "torch/cuda/__init__.py")

    allocators = code(wheel, "c10/cuda/CUDACachingAllocator.h", "c10/core/CachingDeviceAllocator.h")
    actions = "ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP"
    entry = (
        r"Action action_; c10::DeviceIndex device_; size_t addr_; std::shared_ptr<GatheredContext> context_; "
        r"(cudaStream_t|void\*) stream_\{\}; size_t size_; (MempoolId_t mempool_; )?trace_time_ time_"
    )
    yield "a tracker's actions", f"enum Action {{ {actions}, SNAPSHOT, OOM" in allocators
    yield "a tracker's entry", bool(re.search(entry, allocators))

    base = code(wheel, "c10/core/Allocator.h")
    yield "allocate is the first virtual function", "~Allocator() = default; virtual DataPtr allocate(size_t n)" in base
    yield "DataPtr", "DataPtr { private: c10::detail::UniqueVoidPtr ptr_; Device device_;" in base
    getter = r"TORCH_API at::HostAllocator\* getHostAllocator\(|API c10::Allocator\* getCachingHostAllocator\(\);"
    yield "the pinned allocator is exported", bool(re.search(getter, code(wheel, "CachingHostAllocator.h")))

    loops, offsets = code(wheel, "native/cuda/CUDALoops.cuh"), code(wheel, "cuda/detail/OffsetCalculator.cuh")
    members = r"int dims; at::cuda::detail::IntDivider<index_t> sizes_\[MAX_DIMS\]; stride_t strides_\[MAX_DIMS\]\["
    reduction = (
        "const void* src; const char* dst[2]; void* acc_buf; void* cta_buf; int* semaphores; int64_t base_idx; "
        "bool accumulate; bool final_output; int noutputs; ReduceOp("
    )
    for kernel in ("vectorized", "unrolled"):
        signature = rf"void {kernel}_elementwise_kernel\( ?int N, func_t f, array_t data"
        yield f"the {kernel} kernel's parameters", bool(re.search(signature, loops))
    # A lambda lays out what it captures in the order of first use.
    uses = r"GPU_LAMBDA\(int idx\) \{ auto offsets = offset_calc.get\(idx\); \w+\* out = (\(arg0_t\*\)\()?data\[0\]"
    yield "the strided kernel's captures", len(re.findall(uses, loops)) >= 2
    yield "the offset calculator", "MAX_DIMS = 25;" in offsets and bool(re.search(members, offsets))
    yield "the reduction's operands", reduction in code(wheel, "native/cuda/Reduce.cuh")
    fills = r"\[=\] ?__device__\(int idx, accscalar_t rand\) \{ (?:auto offsets = offset_calc.get\(idx\); )?"
    captures = re.findall(
        fills + r"scalar_t\* out = \(scalar_t\*\)&out_data\[", code(wheel, "cuda/DistributionTemplates.h")
    )
    yield "the random fills' captures", len(captures) == 2
    yield from check_tensor_lists(wheel)
    yield "TORCH_LAYOUTS takes this release in", knows_torch_layouts({"torch": version})


def check_tensor_lists(wheel: ZipFile) -> Checks:
    header = code(wheel, "native/cuda/MultiTensorApply.cuh")
    ours = (cuda_calls.SOURCES / "tensor_lists.cpp").read_text()

    def numbers(source: str, name: str) -> list[list[int]]:
        values = re.findall(rf"constexpr \w+ {name}(?:\[\d?\])? = (.*?);", source)
        return [[int(number) for number in re.findall(r"\d+", value)] for value in values]

    scales = 1, numbers(ours, "kLargeScale")[0][0]
    for their_name, our_name in (
        ("depth_to_max_tensors", "kTensors"),
        ("depth_to_max_tensors_scalarlist", "kTensorsWithScalars"),
        ("depth_to_max_tensors_scalarlist_of_complex_double", "kTensorsWithWideScalars"),
        ("depth_to_max_blocks", "kBlocks"),
    ):
        known, theirs = numbers(ours, our_name)[0] * 5, numbers(header, their_name)
        matches = [
            any(each == [scale * number for number in known[: len(each)]] for scale in scales) for each in theirs
        ]
        yield their_name, bool(matches) and all(matches)

    table = r"(unsigned char|block_index_t) block_to_tensor; int(32_t)? block_to_chunk;"
    members = re.sub(r"static constexpr [^;]*; | ?\[(?:[^][]|\[[^][]*\])*\]", "", header)
    for struct, between, last in (
        ("TensorListMetadata", "", r" int(32_t)? start_tensor_this_launch;"),
        ("TensorListScalarListMetadata", "scalar_vals_t scalar_vals; ", ""),
        ("FusedOptimizerTensorListMetadata", r"const void\* state_steps_addresses; ", r" int(32_t)? \w+;"),
    ):
        layout = rf"struct {struct} \{{ const void\* addresses; int64_t numel_for_tensor; {between}{table}{last} \}};"
        yield f"the members of {struct}", bool(re.search(layout, members))

    functors = re.findall(rf"(\w+)> struct ({FOREACH_FUNCTORS}) ", code(wheel, "native/cuda/ForeachFunctors.cuh"))
    others = {name for last, name in functors if last != "res_arg_index"}
    yield "a functor's last argument is its result", bool(functors) and others <= {"PointwiseOpListFunctor"}  # unused
    adam = code(wheel, "native/cuda/fused_adam_utils.cuh")
    yield "Adam's lists", "kGradIdx = 1;" in adam and "if (i != kGradIdx || grad_scale_ptr)" in adam


def check_rmm(wheel: ZipFile, version: str) -> Checks:
    """The callback resource's needs. The native hooks compare each table's signature as they attach."""
    if tuple(map(int, version.split(".")[:2])) < rmm.CALLBACKS_HAVE_STREAMS:
        return
    resources, streams = text(wheel, "memory_resource.pyx"), text(wheel, "/stream.pyx")
    yield "callbacks are given the stream", bool(re.search(r"nbytes,\s+Stream\._from_cudaStream_t", resources))
    yield "a resource takes a stream", "def allocate(self, size_t nbytes, Stream stream" in resources
    for name in ("get_per_device_resource", "set_per_device_resource", "get_log_filenames"):
        yield name, f"def {name}(" in resources
    has_constants = "\nLEGACY_DEFAULT_STREAM =" in streams and "\nPER_THREAD_DEFAULT_STREAM =" in streams
    yield "a stream's handle can be read", "def __cuda_stream__" in streams or has_constants


def parameter_structs(source: str) -> dict[str, list[str]]:
    """Each function's parameters, by their types."""
    structs = re.findall(r"typedef struct (\w+)_params_st \{(.*?)\}", source)
    return {name: _types(members) for name, members in structs}


def _types(members: str) -> list[str]:
    return [re.sub(r"\w+$|\s|\benum\b|\bstruct\b", "", member.strip()) for member in members.split(";")[:-1]]


def check_cupti(wheel: ZipFile, version: str) -> Checks:
    import nvidia.cu13

    for name in cuda_calls.unexplained(cuda_calls.callback_ids(text(wheel, "cupti_driver_cbid.h"))):
        yield f"{name} is decoded, or passed over for a reason", False
    headers = ("generated_cuda_meta.h", "generated_cuda_runtime_api_meta.h")
    ours = "".join(
        path.read_text() for root in nvidia.cu13.__path__ for name in headers for path in Path(root).glob(f"*/{name}")
    )
    built, theirs = parameter_structs(" ".join(ours.split())), parameter_structs(code(wheel, *headers))
    for name in sorted(cuda_calls.decoded() & built.keys() & theirs.keys()):
        yield f"the parameters of {name}", built[name] == theirs[name]
    own = (cuda_calls.SOURCES / "other_releases.hpp").read_text()
    for name, members in re.findall(r"// (cu\w+)\nstruct \w+ \{(.*?)\}", own, re.S):
        if name in theirs:
            yield f"the parameters of {name}", theirs[name][: len(_types(members))] == _types(members)


CHECKS = {"torch": check_torch, "rmm": check_rmm, "nvidia_cuda_cupti": check_cupti}


def main(paths: list[str]) -> int:
    failures = 0
    for path in map(Path, paths):
        name, version = path.name.split("-")[:2]
        check = CHECKS.get(re.sub(r"_cu\d+$", "", name))
        if not check:
            sys.exit(f"{path} is no wheel of PyTorch, RMM or CUPTI")
        with ZipFile(path) as wheel:
            results = list(check(wheel, version))
        failed = [what for what, holds in results if not holds]
        failures += len(failed)
        print(f"{name} {version}: {len(results) - len(failed)} of {len(results)} hold", *failed, sep="\n  fails: ")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
