"""cuDF's pool of pinned memory, through a stand-in for its library."""

import os
import subprocess
from pathlib import Path

from allotrace.analysis import Analysis

SOURCE = """
    from allotrace.hooks import native
    tables = (ctypes.c_uint64 * 8 * 3).in_dll(ctypes.CDLL("./libcudf.so"), "tables")
    native.recorder().allotrace_watch_rmm()
    pinned_pool, pageable, rmm_s_pinned = range(3)
    def function(kind, index, *arguments):
        return ctypes.CFUNCTYPE(*[ctypes.c_uint64] * (len(arguments) + 1))(tables[kind][6 + index])(*arguments)
    allocate = lambda kind, at, stream, size: function(kind, 0, at, stream, size, 8)
    deallocate = lambda kind, at, stream, size: function(kind, 1, at, stream, at, size, 8)

    memory = ctypes.create_string_buffer(4096)  # the recorder reads uploads
    slab, target = cu.malloc(4096, "cuMemHostAlloc", cu.address_of(memory)), cu.malloc(1024)
    owner, other = cu.stream(), cu.stream()
    allocate(pageable, cu.address_of(heap := cu.words(0)), owner, 8)
    allocate(rmm_s_pinned, cu.malloc(50, "cuMemHostAlloc"), owner, 50)
    # The stream that uploads a block may free it at once. Another must wait.
    for size, user in ((100, owner), (200, other)):
        assert allocate(pinned_pool, slab, owner, size) == slab
        cu.call("cuStreamSynchronize", owner)
        cu.call("cuMemcpyHtoDAsync_v2", target, slab, size, user)
        deallocate(pinned_pool, slab, owner, size)
"""


def test_its_blocks_are_recorded_and_checked_in_stream_order(program):
    def build(name, *inputs):
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", f"-Wl,-soname,{name},-z,relro", "-o", name]
        subprocess.run([*command, *inputs], cwd=program.folder, check=True)

    build("librmm.so", "-xc", os.devnull)
    build("libcudf.so", Path(__file__).with_name("cudf_stand_in.cpp"), "-Wl,--no-as-needed,-rpath,$ORIGIN", "librmm.so")
    analysis = Analysis(program.record(SOURCE))
    blocks, pools = analysis.blocks, analysis.trace.meta.pools
    seen = [(size, str(pools[pool])) for size, pool in zip(blocks.size, blocks.pool, strict=True) if pool]
    assert seen == [(50, "rmm pinned"), (100, "cudf pinned"), (200, "cudf pinned")]
    (alarm,) = [finding for finding in analysis.findings if finding.severity != "note"]
    assert alarm.kind == "free-race" and "200 B pinned block from cuDF's pool" in alarm.message
