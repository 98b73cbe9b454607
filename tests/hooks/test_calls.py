"""What the native recorder makes of each kind of call."""

import json
import random

import numpy as np
import pytest
from program import calls, only, ops

from allotrace.trace.schema import NONE, Flag, Memory, Op, PointerFlag

pytestmark = pytest.mark.usefixtures("finished_here")


def test_an_event_has_its_time_thread_device_and_python_line(program):
    trace = program.record("""
        def größe():
            return cu.malloc(4096)
        cu.library().fake_set_device(1)
        größe()
    """)
    events, row = trace.events, only(trace, Op.ALLOC)
    assert (trace.name(row), events.size[row], events.memory[row]) == ("cuMemAlloc", 4096, Memory.DEVICE)
    assert (events.result[row], events.device[row], events.thread[row]) == (0, 1, trace.meta.pid)
    assert events.time[row] > 0 and events.duration[row] > 0
    assert [(f.line, f.function) for f in trace.stack(row) if f.file.endswith("app.py")] == [
        (3, "größe"),
        (5, "<module>"),
    ]
    assert any("_ctypes" in frame.module for frame in trace.stack(row))
    assert trace.meta.command[1:] == ["app.py"]
    assert (trace.meta.complete, trace.meta.ordered, trace.meta.from_start) == (True, True, True)
    assert [(d.index, d.name, d.total_bytes) for d in trace.meta.devices] == [(1, "Fake card", 8 << 30)]
    assert trace.meta.versions["cuda"] == "13.0"


def test_times_keep_to_the_monotonic_clock(program):
    done = program.run("""
        import time
        readings = []
        for turn in range(1500):
            before = time.monotonic_ns()
            cu.call("cuCtxSynchronize")
            readings.append([before, time.monotonic_ns()])
            time.sleep(0.0001 * (turn % 3))
        print(readings)
    """)
    (before, after), events = np.array(json.loads(done.stdout)).T, program.trace().events
    rows = events.where(Op.DEVICE_SYNC)
    begun, ended = events.time[rows], events.time[rows] + events.duration[rows]
    # One origin puts every call between the readings round it.
    assert (before - begun).max() <= (after - ended).min() + 2000
    assert (ended[:-1] < begun[1:]).all()


def test_more_threads_than_the_recorders_own_memory_holds(program):
    trace = program.record("""
        kernel = cu.Kernel("fill", 8)
        for size in range(1, 1201):
            thread = threading.Thread(target=lambda: kernel(0, cu.malloc(size)))
            thread.start(), thread.join()
    """)
    rows = trace.events.where(Op.ALLOC)
    assert trace.events.size[rows].tolist() == list(range(1, 1201))
    assert trace.pointers["address"].tolist() == trace.events.address[rows].tolist()


def test_only_allocator_and_rank_settings_are_kept(program):
    trace = program.record("\ncu.malloc(8)", RANK="3", SECRET_TOKEN="hunter2")
    assert trace.meta.settings["RANK"] == "3"
    assert "hunter2" not in trace.meta.to_json()


def test_each_kind_of_allocation_and_free(program):
    trace = program.record("""
        s = cu.stream()
        cu.call("cuMemFree_v2", cu.malloc(1, "cuMemAllocManaged"))
        cu.call("cuMemFreeHost", cu.malloc(2, "cuMemHostAlloc"))
        cu.call("cuMemHostRegister_v2", 0x5000_0000, 3, 0)
        cu.call("cuMemHostUnregister", 0x5000_0000)
        cu.call("cuMemFreeAsync", cu.create("cuMemAllocAsync", 0x3_0000_0000, 4, s), s)
        pitch = cu.words(512)
        cu.call("cuMemFree_v2", cu.create("cuMemAllocPitch_v2", 0x6100_0000_0000, cu.address_of(pitch), 100, 3, 4))
        cu.call("cuMemMap", 0x6200_0000_0000, 6, 0, 77, 0)
        cu.call("cuMemUnmap", 0x6200_0000_0000, 6)
    """)
    events = trace.events
    allocs, frees = events.where(Op.ALLOC), events.where(Op.FREE)
    assert events.size[allocs].tolist() == [1, 2, 3, 4, 3 * 512, 6]
    assert events.memory[allocs].tolist() == [Memory.MANAGED, Memory.PINNED, Memory.REGISTERED] + [Memory.DEVICE] * 3
    assert events.block[frees].tolist() == events.block[allocs].tolist() == list(range(6))
    assert events.flags[frees].tolist() == events.flags[allocs].tolist() == [0, 0, 0, Flag.ASYNC, 0, Flag.VIRTUAL]
    assert trace.shape_of(allocs[4])[["width", "height", "pitch"]].tolist() == (100, 3, 512)


def test_ids_survive_the_reuse_of_handles(program):
    trace = program.record("""
        for _ in range(2):
            s, e = cu.stream(handle=0x500), cu.event(handle=0x600)
            cu.call("cuEventRecord", e, s)
            cu.call("cuEventDestroy_v2", e)
            cu.call("cuStreamDestroy_v2", s)
        cu.call("cuEventRecord", e, s)
    """)
    records = trace.events.where(Op.EVENT_RECORD)
    assert trace.events.stream[records].tolist() == trace.events.cuda_event[records].tolist() == [0, 1, 1]


def test_handle_zero_is_legacy_or_per_thread_by_entry_point(program):
    trace = program.record("""
        def syncs():
            for name, handle in (("", 0), ("", 1), ("_ptsz", 0), ("", 2)):
                cu.call("cuStreamSynchronize" + name, handle)
        syncs()
        thread = threading.Thread(target=syncs)
        thread.start(), thread.join()
    """)
    events = trace.events
    assert events.stream[events.where(Op.STREAM_SYNC)].tolist() == [0, 0, 1, 1, 0, 0, 2, 2]
    kinds = [Flag.LEGACY, Flag.PER_THREAD, Flag.PER_THREAD]
    assert events.flags[events.where(Op.STREAM_CREATE)].tolist() == [kind | Flag.IMPLICIT for kind in kinds]


def test_copies_know_both_sides_and_their_shape(program):
    trace = program.record("""
        import struct
        s, device, pinned, host = cu.stream(), cu.malloc(4096), cu.malloc(4096, "cuMemHostAlloc"), cu.words(*[0] * 512)
        cu.call("cuMemcpyHtoD_v2", device, cu.address_of(host), 4096)
        cu.call("cuMemcpyDtoHAsync_v2", pinned, device + 8, 16, s)
        side = "QQI4xQQQQ"
        source, target = struct.pack(side, 8, 2, 2, 0, device, 0, 256), struct.pack(side, 0, 0, 1, pinned, 0, 0, 32)
        flat = ctypes.create_string_buffer(source + target + struct.pack("QQ", 32, 4))
        cu.call("cuMemcpy2DAsync_v2", cu.address_of(flat), s)
        lists = [cu.words(pinned, pinned + 64), cu.words(device, device + 64), cu.words(10, 20)]
        cu.call("cuMemcpyBatchAsync_v2", *map(cu.address_of, lists), 2, 0, 0, 0, s)
        cu.call("cuMemsetD32Async", device, 0, 5, s)
    """)
    events = trace.events
    copies, device = events.where(Op.COPY), events.address[events.where(Op.ALLOC)[0]]
    assert events.source_memory[copies].tolist() == [Memory.PAGEABLE] + [Memory.DEVICE] * 4
    assert events.memory[copies].tolist() == [Memory.DEVICE] + [Memory.PINNED] * 4
    assert events.size[copies].tolist() == [4096, 16, 128, 10, 20]
    assert events.flags[copies].tolist() == [0, Flag.ASYNC, Flag.ASYNC, Flag.ASYNC, Flag.ASYNC | Flag.BATCH]
    assert events.source[copies[2]] == device + 2 * 256 + 8
    assert trace.shape_of(copies[2])[["width", "height", "pitch", "source_pitch"]].tolist() == (32, 4, 32, 256)
    assert events.size[only(trace, Op.MEMSET)] == 20


def test_a_launch_has_its_name_and_pointer_arguments(program):
    trace = program.record("""
        a, b, host = cu.malloc(64), cu.malloc(64), cu.words(0)
        kernel = cu.Kernel("_Z4movePfPKfi", 8, 16, 4, 8)
        for packed in (False, True):
            kernel(0, a, [7, b + 8], 1000, cu.address_of(host), packed=packed)
    """)
    a, b = trace.events.address[trace.events.where(Op.ALLOC)].tolist()
    launches = trace.events.where(Op.LAUNCH).tolist()
    assert len(launches) == 2
    for row in launches:
        pointers = trace.pointers_of(row)
        assert trace.label(row) == "move(float*, float const*, int)"
        assert (trace.events.value[row], trace.events.size[row]) == (1000, 128)
        assert pointers["address"].tolist()[:2] == [a, b + 8]
        assert pointers[["offset", "parameter", "parameter_size", "memory"]].tolist() == [
            (0, 0, 8, Memory.DEVICE),
            (8, 1, 16, Memory.DEVICE),
            (0, 3, 8, Memory.PAGEABLE),
        ]


def test_a_slot_that_ever_held_noise_is_flagged_in_every_launch(program):
    trace = program.record("""
        a = cu.malloc(64)
        kernel = cu.Kernel("reduce", 128)
        kernel(0, [a, a] + [0] * 14)
        kernel(0, [a, 12345] + [0] * 14)
    """)
    assert trace.pointers[["offset", "flags"]].tolist() == [(0, 0), (8, PointerFlag.NOISY_SLOT), (0, 0)]


@pytest.mark.parametrize("seed", range(2))
def test_a_large_struct_gives_each_pointer_and_each_noisy_slot(program, seed):
    choose, block = random.Random(seed), 0x6000_FFFF_F000  # it straddles a multiple of 4 GiB
    inside, outside = [block, block + 0x1FFF], [1, 1 << 32, block - 1, block + 0x2000, block | 1 << 63]
    launches, expected = [], []
    for count in (9, 12, 30, 64, 65, 131):
        structs = [
            [choose.choice(choose.choices([[0], inside, outside], [20, 1, 3])[0]) for _ in range(count)]
            for _ in range(12)
        ]
        launches.append(structs)
        noisy = {at for words in structs for at, word in enumerate(words) if word in outside}
        expected += [
            (word, 8 * at, PointerFlag.NOISY_SLOT * (at in noisy))
            for words in structs
            for at, word in enumerate(words)
            if word in inside
        ]
    trace = program.record(f"""
        cu.malloc(0x2000, at={block})
        kernels = [(cu.Kernel(f"k{{len(structs[0])}}", 8 * len(structs[0])), structs) for structs in {launches}]
        for kernel, structs in kernels:
            for words in structs:
                kernel(0, words)
    """)
    assert trace.pointers[["address", "offset", "flags"]].tolist() == expected
    assert len({flags for *_, flags in expected}) == 2


def test_a_word_in_the_heap_is_the_hosts_and_one_far_beyond_it_is_nobodys(program):
    trace = program.record("""
        libc = ctypes.CDLL(None)
        libc.sbrk.restype = ctypes.c_uint64
        cu.malloc(64)
        start = libc.sbrk(ctypes.c_ssize_t(1 << 16))
        cu.call("cuMemHostRegister_v2", start + 8192, 4096, 0)
        cu.Kernel("k", 8, 8, 8)(0, start + 4096 & -16, start + 8192, start + (1 << 32) | 1 << 44)
    """)
    assert trace.pointers["memory"].tolist() == [Memory.PAGEABLE, Memory.REGISTERED, Memory.UNMAPPED]


def test_an_upload_keeps_its_pointers_and_nothing_else(program):
    trace = program.record("""
        table, target = cu.malloc(64), cu.malloc(64)
        host = cu.words(424242, target)
        cu.call("cuMemcpyHtoD_v2", table, cu.address_of(host), 16)
    """)
    target = trace.events.address[trace.events.where(Op.ALLOC)[1]]
    assert trace.pointers[["row", "address", "offset"]].tolist() == [(only(trace, Op.COPY), target, 8)]


def test_a_runtime_call_and_its_driver_call_are_one_event(program):
    trace = program.record("""
        with cu.during("cudaMalloc_v3020", 0, 64):
            block = cu.malloc(64)
        with cu.during("cudaStreamCreate_v3020", 0):
            cu.stream()
        with cu.during("cudaFree_v3020", block + 1, result=1):
            cu.call("cuMemFree_v2", block + 1, result=1)
    """)
    assert [trace.name(row) for row in calls(trace)] == ["cudaMalloc", "cudaStreamCreate", "cudaFree"]
    assert trace.events.result.tolist() == [0, 0, 1]
    assert trace.events.has(Flag.RUNTIME).all()


def test_failures_that_never_reach_the_driver_and_who_collects_them(program):
    trace = program.record("""
        cu.call("cudaGetLastError_v3020")
        cu.call("cudaMemcpy2DAsync_v3020", 0x1000, 8, 0x2000, 64, 64, 4, 4, 0, result=12)
        cu.call("cudaSetDevice_v3020", 9, result=101)
        cu.call("cudaSetDevice_v3020", 0)
        cu.call("cudaGetLastError_v3020", result=101)
        cu.call("cudaGetLastError_v3020")
        cu.malloc(1 << 40, result=2)
    """)
    assert ops(trace) == ["copy", "call", "last_error", "alloc"]
    rows = calls(trace)
    assert trace.events.result[rows].tolist() == [12, 101, 0, 2]
    assert trace.events.value[rows[2:]].tolist() == [101, 7_000_000_000]
    assert trace.events.block[rows[3]] == NONE
    assert all(trace.stack(row)[0].module for row in rows)


def test_an_allocation_comes_after_the_free_that_made_room_for_it(program):
    trace = program.record("""
        first, out = cu.malloc(64), cu.words(0)
        with cu.during("cuMemAlloc_v2", cu.address_of(out), 32):
            thread = threading.Thread(target=cu.call, args=("cuMemFree_v2", first))
            thread.start(), thread.join()
            out[0] = first
    """)
    assert ops(trace) == ["alloc", "free", "alloc"]


def test_spinning_on_a_query_leaves_its_first_and_last_answer(program):
    trace = program.record("""
        e = cu.event()
        for _ in range(1000):
            cu.call("cuEventQuery", e, result=600)
        cu.call("cuEventQuery", e)
    """)
    assert trace.events.result[trace.events.where(Op.EVENT_QUERY)].tolist() == [600, 0]


def test_a_captured_graph_is_tied_to_its_executable(program):
    trace = program.record("""
        s, graph = cu.stream(), cu.words(0x700)
        cu.call("cuStreamBeginCapture_v2", s, 0)
        cu.call("cuStreamEndCapture", s, cu.address_of(graph))
        cu.call("cuGraphLaunch", cu.create("cuGraphInstantiateWithFlags", 0x800, 0x700, 0), s)
    """)
    events = trace.events
    made = only(trace, Op.GRAPH_INSTANTIATE)
    assert events.value[made] == events.graph[only(trace, Op.CAPTURE_END)] != events.graph[made]
    assert events.graph[only(trace, Op.GRAPH_LAUNCH)] == events.graph[made]


def test_remembered_native_stacks_match_unwound_ones(program):
    trace = program.record("""
        for _ in range(3):
            cu.malloc(8)
    """)
    assert len(set(trace.events.stack[trace.events.where(Op.ALLOC)].tolist())) == 1
