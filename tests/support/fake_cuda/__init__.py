"""A program's side of a made-up CUDA: each function here fires the callbacks that the real call would.

The callbacks' names and numbers come from CUPTI's own headers. `ALLOTRACE_CUPTI` names the library built from
driver.cpp, which stands in for the driver as well.
"""

import ctypes
import itertools
import os
import re
import struct
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

DRIVER, RUNTIME = 1, 2
FUTURE_CALL = "cuDoSomethingNew"
_handles = itertools.count(0x10_0000, 0x100)
_addresses = itertools.count(0x6000_0000_0000, 1 << 24)


def headers():
    import nvidia.cu13

    return next(folder for path in nvidia.cu13.__path__ if (folder := Path(path, "include")).is_dir())


def build(folder):
    library, here = folder / "libcuda.so.1", Path(__file__).parent
    sources = [here / "driver.cpp", here / "sanitizer.cpp"]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers()}"]
    flags += [f"-I{headers().parent}/compute-sanitizer/include", f"-I{here.parents[2]}/allotrace/native"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library, "-ldl"], check=True)
    return library


@cache
def callback_ids():
    """Those of the installed headers, those that CUPTI 13.5 added, and one that no release has."""
    newer = (Path(__file__).parents[2] / "data/newer_driver_calls.txt").read_text().splitlines()
    return {name: (DRIVER, int(number)) for name, number in map(str.split, [*newer, f"{FUTURE_CALL} 2000"])} | {
        name: (domain, int(number))
        for domain, header in ((DRIVER, "cupti_driver_cbid.h"), (RUNTIME, "cupti_runtime_cbid.h"))
        for name, number in re.findall(r"CBID_(_*cu\w+) += (\d+)", (headers() / header).read_text())
        if not re.fullmatch(r"cuda\d+", name)  # an id that was kept for a later call
    }


@cache
def library():
    loaded = ctypes.CDLL(os.environ["ALLOTRACE_CUPTI"].split(":")[0])
    for name, (domain, number) in callback_ids().items():
        loaded.fake_name(domain, number, name.encode())
    return loaded


@cache
def init():
    library().fake_init()


def address_of(data):
    return ctypes.addressof(data)


def words(*values):
    return (ctypes.c_uint64 * len(values))(*values)


def _enter(name, values, layout):
    """Returns the function that ends the call, given its result."""
    init()
    fire, (domain, number) = library().fake_callback, callback_ids()[name]
    parameters = struct.pack(layout or f"{len(values)}Q", *values) + bytes(64)
    fire(domain, number, 0, parameters, 0)
    return lambda result: fire(domain, number, 1, parameters, result)


@contextmanager
def during(name, *values, layout=None, result=0):
    """The body runs inside the call. Parameters are 8 bytes each, unless `layout` gives a struct format."""
    leave = _enter(name, values, layout)
    yield
    leave(result)


def call(name, *values, layout=None, result=0):
    _enter(name, values, layout)(result)  # not through `during`, which is slow for a program that makes 100,000 calls


def create(name, value, *values, layout=None, result=0):
    """A call whose first parameter receives `value`."""
    out = ctypes.c_uint64()
    leave = _enter(name, (address_of(out), *values), layout)
    out.value = value
    leave(result)
    return value


def malloc(size, name="cuMemAlloc_v2", at=None, **options):
    return create(name, at or next(_addresses), size, **options)


def steps(first, stop, begun=None):
    """Three events and four of the journal's slots for each step; see driver.cpp."""
    init()
    library().fake_steps(ctypes.c_uint64(first), ctypes.c_uint64(stop), begun)


def stream(flags=1, handle=None):
    return create("cuStreamCreate", handle or next(_handles), flags)


def stall(stream):
    """Work that is queued on the stream from now on does not run until `finish`."""
    library().fake_stall(ctypes.c_void_p(stream))


def finish(stream):
    """Waits for the stream with no CUDA call, as a host does that polls a flag which the stream's last kernel sets."""
    library().fake_finish(ctypes.c_void_p(stream))


def event(handle=None):
    return create("cuEventCreate", handle or next(_handles), 0)


class Kernel(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("count", ctypes.c_size_t), ("sizes", ctypes.c_size_t * 32))

    def __init__(self, name, *sizes):
        super().__init__(name.encode(), len(sizes), (ctypes.c_size_t * 32)(*sizes))

    def __call__(self, stream, *arguments, name="cuLaunchKernel", packed=False, grid=(2, 1), **options):
        """Each argument is a word or a list of words. `packed` passes them in one buffer, as cuBLAS does."""
        arguments = [argument if isinstance(argument, list) else [argument] for argument in arguments]
        apart = [words(*argument) for argument in arguments]
        table = words(*map(address_of, apart))
        buffer = words(*itertools.chain(*arguments))
        size = words(ctypes.sizeof(buffer))
        extra = words(1, address_of(buffer), 2, address_of(size), 0)
        passed = (0, address_of(extra)) if packed else (address_of(table), 0)
        call(name, address_of(self), *grid, 1, 64, 1, 1, 0, stream, *passed, layout="Q7I3Q", **options)
