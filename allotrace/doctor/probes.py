"""What `allotrace doctor` tries out. Each runs in its own process, so that a crash or a hang can be reported."""

import ctypes
import json
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

PROBE_BYTES = 123_392


def driver() -> dict[str, Any]:
    cuda = ctypes.CDLL("libcuda.so.1")
    version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    cuda.cuDriverGetVersion(ctypes.byref(version))
    devices = []
    if not (result := cuda.cuInit(0)):
        cuda.cuDeviceGetCount(ctypes.byref(count))
        for index in range(count.value):
            cuda.cuDeviceGetName(name, len(name), index)
            devices.append(name.value.decode(errors="replace"))
    return {"version": version.value, "result": result, "devices": devices}


def cupti() -> dict[str, Any]:
    from allotrace.hooks.native import cupti_paths

    paths = [*filter(None, cupti_paths().split(":")), "libcupti.so.13", "libcupti.so.12"]
    for path in paths:
        with suppress(OSError):
            ctypes.CDLL(path).cuptiSubscribe  # noqa: B018
            return {"path": path}
    raise OSError(f"cannot load {' or '.join(paths)}")


def hook() -> dict[str, Any]:
    return {"ran": "allotrace.hooks.startup" in sys.modules}


def allocate(library: str, on_device: str) -> dict[str, Any]:
    """Takes one block. With no device to take it from, only imports the library, which attaches its adaptor."""
    if library == "cuda":
        cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        result = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        result = result or cuda.cuCtxSetCurrent(context)
        if result := result or cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(PROBE_BYTES)):
            raise OSError(f"a small allocation failed with CUDA error {result}")
        return {}
    module = import_module(library)
    if library == "torch" and not module.version.cuda:
        return {"version": str(module.__version__), "cpu_only": True}
    if on_device:
        from allotrace.hooks.adaptors.registry import adaptor_for

        adaptor_for(library).allocate(module, PROBE_BYTES)
    return {"version": str(module.__version__)}


def load(*modules: str) -> dict[str, Any]:
    first, *_ = map(import_module, modules)
    return {"version": str(getattr(first, "__version__", ""))}


if __name__ == "__main__":
    try:
        answer = globals()[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        answer = {"error": str(error) or repr(error)}
    print(f"\n{json.dumps(answer)}")
