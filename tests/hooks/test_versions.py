"""Releases of PyTorch, RMM and CUDA other than the newest that we know, through stand-ins for each."""

import os
import subprocess
from pathlib import Path

import fake_cuda
import pytest
from program import sizes
from story import Story

from allotrace.analysis import Analysis
from allotrace.trace.schema import Flag, Op

pytestmark = pytest.mark.usefixtures("finished_here")

TORCH = """
import ctypes, os, types
__version__, version = os.environ.get("FAKE_VERSION", "3.1.0"), types.SimpleNamespace(cuda="13.0")
c10 = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "lib", "libc10_cuda.so"))
c10.fake_allocate.argtypes = c10.fake_free.argtypes = [ctypes.c_uint64] * 3
cuda = types.SimpleNamespace(_lazy_call=lambda call: call(), get_allocator_backend=lambda: "native")
"""
PRELUDE = """
        import torch
        c10, slab = torch.c10, cu.malloc(1 << 21)
"""


@pytest.fixture(scope="session")
def torch_package(tmp_path_factory):
    package = tmp_path_factory.mktemp("torch") / "torch"
    (lib := package / "lib").mkdir(parents=True)
    (package / "__init__.py").write_text(TORCH)
    source = Path(fake_cuda.__file__).with_name("c10.cpp")
    for name, flags in (("libc10.so", ["-DREPORTS"]), ("libc10_cuda.so", [f"-L{lib}", "-lc10", "-Wl,-rpath,$ORIGIN"])):
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", f"-Wl,-soname,{name}", source, *flags]
        subprocess.run([*command, "-o", lib / name], check=True)
    return package


@pytest.fixture
def with_torch(program, torch_package):
    program.env["PYTHONPATH"] += f":{torch_package.parent}"
    return program


def blocks(trace):
    return [row for row in trace.events.where(Op.ALLOC) if trace.events.pool[row]]


@pytest.mark.parametrize(("layout", "size"), [("new", 1000), ("old", 1000), ("unknown", 1024)])
def test_pytorch_s_private_layout_is_used_only_once_an_allocation_has_confirmed_it(with_torch, layout, size):
    source = """
        side = cu.stream()
        for _ in range(20):
            c10.fake_allocate(slab, 1000, 0)
            c10.fake_free(slab, 1000, 0)
        c10.fake_allocate(slab, 1000, 0)
        cu.call("cuMemsetD8Async", slab, 0, 1000, side)
        c10.fake_free(slab, 1000, 0)
        c10.fake_allocate(slab, 1000, 0)
        cu.call("cuMemsetD8Async", slab, 0, 1000, 0)
        c10.fake_allocate(0, 1000, 0)
    """
    trace = with_torch.record(PRELUDE + source, FAKE_LAYOUT=layout)
    assert trace.events.size[blocks(trace)].tolist() == [size] * 23
    assert any("rounded up" in notice for notice in trace.meta.notices) == (layout == "unknown")
    assert not trace.events.has(Flag.GRAPH_POOL | Flag.DEFERRED).any()
    assert {f.kind for f in Analysis(trace).findings if f.severity == "error"} == {"free-race", "out-of-memory"}


@pytest.mark.parametrize("layout", ["new", "old", "unknown"])
def test_a_private_pool_is_a_graph_s_only_once_it_is_captured_into(with_torch, layout):
    source = """
        c10.fake_set_stream(stream := cu.stream())
        for offset, pool, is_captured in ((0, 1, False), (4096, 2, True), (4096, 2, False), (0, 1, False)):
            cu.library().fake_capture(ctypes.c_void_p(stream if is_captured else 0))
            c10.fake_allocate(slab + offset, 512, pool)
            c10.fake_free(slab + offset, 512, pool)
    """
    trace = with_torch.record(PRELUDE + source, FAKE_LAYOUT=layout)
    assert trace.events.has(Flag.GRAPH_POOL, blocks(trace)).tolist() == [False, True, True, False]
    assert [trace.label(row) for row in blocks(trace)] == [f"(0, {n})" if layout == "new" else "" for n in (1, 2, 2, 1)]


def test_a_pytorch_that_is_too_old_is_said_to_be_unchecked(with_torch):
    trace = with_torch.record(PRELUDE, FAKE_VERSION="2.3.1")
    assert Analysis(trace).limits[0].startswith("The tensors of PyTorch 2.3.1 were not checked")


@pytest.mark.parametrize(("version", "expected"), [("2.4.0", ["use-after-free"]), ("2.99.0", [])])
def test_a_kernel_s_struct_is_read_only_in_releases_where_it_was_checked(version, expected):
    story = Story(versions={"torch": version})
    story.free(block := story.take(story.pool("torch", "device"), stream=story.default))
    pointers = [(block.address, 1048 - 64, 0, 1048, block.memory, 0)]
    story.launch(story.default, kernel="void at::native::reduce_kernel<512>(Op)", pointers=pointers)
    assert story.alarms() == expected


RMM = """
import os, struct, sys, types
__version__ = os.environ["FAKE_VERSION"]
mr = sys.modules["rmm.rmm"] = types.ModuleType("rmm.mr")
resources = {}

class Stream(complex):  # which has room for two words that Python cannot name as integers
    def __new__(cls, handle):
        return super().__new__(cls, 0.5, *struct.unpack("d", struct.pack("q", handle)))

LEGACY_DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM = Stream(1), Stream(2)

class PoolMemoryResource:
    def allocate(self, size, stream):
        return 0x6000_0000_0000
    def deallocate(self, address, size, stream):
        pass

class CallbackMemoryResource:
    def __init__(self, allocate, deallocate):
        self.allocate, self.deallocate = allocate, deallocate

def current():
    return resources.setdefault(0, PoolMemoryResource())

mr.CallbackMemoryResource = CallbackMemoryResource
mr.get_per_device_resource = mr.get_current_device_resource = lambda device=0: current()
mr.set_per_device_resource = resources.__setitem__
mr.get_log_filenames = lambda: {device: type(resource).__name__ for device, resource in resources.items()}
"""


@pytest.mark.parametrize(("version", "expected"), [("25.10.00", [1, 100]), ("24.04.00", [1])])
def test_an_rmm_whose_streams_hide_their_handles_runs_unharmed(program, version, expected):
    (program.folder / "rmm.py").write_text(RMM)
    source = """
        import gc, weakref, rmm
        cu.malloc(1)
        stream = rmm.Stream(cu.stream())
        address, served_by = rmm.current().allocate(100, stream), weakref.ref(rmm.current())
        assert rmm.mr.get_log_filenames() == {0: "PoolMemoryResource"}
        own = rmm.mr.get_current_device_resource()
        rmm.mr.set_per_device_resource(0, rmm.PoolMemoryResource())
        gc.collect()
        served_by().deallocate(address, 100, stream)
    """
    trace = program.record(source, FAKE_VERSION=version)
    assert sizes(trace) == expected
    created = trace.events.stream[trace.events.where(Op.STREAM_CREATE)].tolist()
    assert trace.events.stream[blocks(trace)].tolist() == created[: len(expected) - 1]
    assert bool(Analysis(trace).unchecked_pools) == (version == "24.04.00"), trace.meta.notices


@pytest.mark.parametrize(
    ("driver", "loaded", "expected"),
    [("13000", None, 13), ("12040", None, 12), ("13000", "libcudart.so.12", 12), ("13000", "libcupti.so.12", 12)],
)
def test_the_cupti_is_the_program_s_own_or_the_newest_that_the_driver_can_run(
    program, fake_driver, driver, loaded, expected
):
    source = "int cuptiGetVersion(int* version) { *version = MAJOR; return 0; }"
    for name, major in (("libcupti.so.13", 13), ("libcupti.so.12", 12)):
        flags = [f"-DMAJOR={major}", f"-Wl,-soname,{name},--no-as-needed", "-o", program.folder / name]
        subprocess.run(["cc", "-shared", "-xc", "-", "-xnone", *flags, fake_driver], input=source.encode(), check=True)
    subprocess.run(
        ["cc", "-shared", "-xc", os.devnull, "-Wl,-soname,libcudart.so.12", "-o", "libcudart.so.12"],
        cwd=program.folder,
        check=True,
    )
    trace = program.record(
        f"""
        os.environ["ALLOTRACE_CUPTI"] = {str(fake_driver)!r}
        cu.library()
        if {loaded!r}:
            ctypes.CDLL("./{loaded}")
        cu.malloc(1)
    """,
        ALLOTRACE_CUPTI=f"{program.folder}/libcupti.so.13:{program.folder}/libcupti.so.12",
        FAKE_DRIVER_VERSION=driver,
    )
    assert (trace.meta.versions["cupti"], sizes(trace)) == (str(expected), [1])
