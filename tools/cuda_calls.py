"""Says of each driver call whether the recorder decodes it, treats it as unknown, or why it need do neither."""

import re
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "allotrace/native/recorder/cuda"

PASSED_OVER = {
    "is an id that is kept for later": r"cuda\d+",
    "only asks": r"\w*(Get|Query|Enumerate|Occupancy|CanAccess|Is[A-Z]|FindInClone|DebugDotPrint)\w*"
    r"|cuDevice(ComputeCapability|TotalMem)\w*",
    "cannot be called through today's cuda.h": r"cuSemaphore\w+|cuMultiKernelCooperativeDomain\w+"
    r"|cuMem(cpy_v2|HostAlloc_v2|Peer\w+)"
    r"|cuCompilePtx|cuBinaryFree|cuStreamSetFlags|cu64\w+|cuMem(Alloc|AllocPitch|AllocHost|Free)"
    r"|cuMemHostRegister|cuMemcpy([HDA]to[HDA]|2D|3D|2DUnaligned)(Async)?"
    r"|cuMemset(D2)?D\d+|cu(Ctx|Event|Stream)Destroy",
    "sets up a context or a part of a device": r"cuInit|cuCtx(Create|Attach|Detach|Push|Pop|Set|From|Reset)\w*"
    r"|cuCtx(En|Dis)ablePeerAccess|cuDevicePrimaryCtx(Retain|Release|SetFlags)\w*|cuGreenCtx(Create|Destroy)"
    r"|cuDev(Sm)?Resource\w+",
    "loads or sets up code": r"cu(Module|Library)Load\w*|cuLink\w+|cuFunc(Set\w+|Load)|cuKernelSet\w+|cuParamSet\w+",
    "is about arrays and textures, which have no address": r"cu(Mipmapped)?Array\w+|cu(Tex|Surf)(Ref|Object)\w+"
    r"|cuMemMapArrayAsync",
    "is about a graphics API's memory, which is no block": r"cu(D3D|GL|EGL|WGL|VDPAU|Graphics)\w+"
    r"|cuStreamCreateForCaptureToCig|cuEventCreateFrom(EGL|NVN)Sync",
    "serves a tool": r"cu(Profiler|Coredump|Logs|Checkpoint)\w+|cuDevice(Un)?[rR]egisterAsyncNotification|cuNN\w+",
    "sets up a pool or a mapping, whose blocks come from other calls": r"cuMemPool(TrimTo|Set\w+|Create|Destroy)"
    r"|cuMemPool(Export|Import)\w+Handle|cu(Device|Mem)SetMemPool|cuMem(SetAccess|RetainAllocationHandle)"
    r"|cuMemImportFromShareableHandle|cuDevice(GraphMemTrim|SetGraphMemAttribute)|cu(Import|Destroy)External\w+"
    r"|cuMulticast(Create|AddDevice|Unbind)|cuLogicalEndpoint(Id\w+|Create|AddDevice|Destroy|Unbind|Export|Import)",
    "builds a graph, which is read back when it is instantiated": r"cuGraph(Create|AddEmptyNode|Upload)"
    r"|cuGraph(Add|Remove)Dependencies\w*|cuGraph(Exec)?HostNodeSetParams|cuGraphKernelNode(Set|Copy)Attributes?"
    r"|cuGraph\w*ExternalSemaphores\w+|cuGraphConditionalHandleCreate|cu\w*UserObject\w*",
    "lets another party go on, and orders nothing here": r"cuSignalExternalSemaphoresAsync|cuFlushGPUDirectRDMAWrites",
    "changes how work is scheduled, and not its order": r"cuStream(Set|Copy)Attributes?|cuStreamAttachMemAsync"
    r"|cuThreadExchangeStreamCaptureMode",
}


def callback_ids(header: str) -> dict[str, int]:
    """From the text of cupti_driver_cbid.h or cupti_runtime_cbid.h."""
    return {name: int(number) for name, number in re.findall(r"CBID_(_*cu\w+) += (\d+)", header)}


def decoded() -> set[str]:
    sources = "".join(path.read_text() for path in SOURCES.glob("decode_*.cpp"))
    names = set(re.findall(r'"(_*cu\w+)"', sources)) | set(re.findall(r"\bON\(\s*(cu\w+)", sources))
    return names | {name for pair in re.findall(r"ON_BOTH\(\s*(cu\w+),\s*(cu\w+),\s+(?!\.)", sources) for name in pair}


def unknown_to_recorder() -> tuple[set[str], int]:
    """The calls that it lists as unreadable, and the id after which every call is."""
    source = (SOURCES / "unknown_calls.cpp").read_text()
    return set(re.findall(r'"(cu[A-Z]\w+)"', source)), int(re.findall(r"kLastReviewed = (\d+)", source)[0])


def unexplained(ids: dict[str, int]) -> list[str]:
    """The driver's calls that nobody has looked at."""
    unreadable, last_reviewed = unknown_to_recorder()
    handled, passed_over = decoded() | unreadable, re.compile("|".join(PASSED_OVER.values()))
    names = {re.sub("_pt(sz|ds)", "", name): number for name, number in ids.items()}
    return [
        name
        for name, number in names.items()
        if name not in handled and (number > last_reviewed or not passed_over.fullmatch(name))
    ]
