"""One program of many small ones, for test_kernels.py. Each function's docstring is the alarm that it must draw."""

import ctypes
import itertools

import fake_cuda as cu
from fake_cuda.watched import Graph, Kernel, atomic, capture, read, write

from allotrace.hooks import native

# As a library's frames, these do not make every launch a repeat of the first.
for function in (cu.during.__wrapped__, cu.call, cu.create, cu.malloc, Kernel.__call__, Graph.launch):
    function.__code__ = function.__code__.replace(co_filename="/site-packages/cuda/driver.py")

recorder, one, other = native.recorder(), cu.stream(), cu.stream()
POOL, SLAB = recorder.allotrace_pool(b"rmm", b"pool", 0), 1 << 20
own, second, library = Kernel("own"), Kernel("second"), Kernel("cupy_multiply")


def take(address, size, stream=one):
    recorder.allotrace_pool_alloc(POOL, address, size, stream, 0)
    return address


def give_back(address, size):
    recorder.allotrace_pool_free(POOL, address, size, one, False)


def neighbours(*sizes, at=None):
    """Blocks of a new slab, packed as a pool packs them."""
    recorder.allotrace_set_active_pool(POOL)
    slab = cu.malloc(SLAB, at=at)
    recorder.allotrace_set_active_pool(0)
    offsets = itertools.accumulate((size + -size % 512 for size in sizes), initial=0)
    return [take(slab + offset, size) for offset, size in zip(offsets, sizes, strict=False)]


def filled(*sizes, **options):
    blocks = neighbours(*sizes, **options)
    for block, size in zip(blocks, sizes, strict=True):
        cu.call("cuMemsetD8_v2", block, 0, size)
    cu.call("cuCtxSynchronize")
    return blocks


def real_slab(kept=[]):  # noqa: B006
    """For blocks whose contents the patches load."""
    kept.append(ctypes.create_string_buffer(2 * SLAB))
    return ctypes.addressof(kept[-1]) + 511 & -512


def store_pointer(at, pointer):
    ctypes.c_uint64.from_address(at).value = pointer


def a_store_into_padding():
    """error out-of-bounds: own writes up to 96 B past the end"""
    (out,) = neighbours(4000)
    own(one, [out], write(out, 1024))


def a_store_into_a_neighbour():
    """error out-of-bounds: 512 B past the end of a 4 KiB block .*, inside an 8 KiB block"""
    out, _ = neighbours(4096, 8192)
    own(one, [out], write(out, 1152))


def a_read_before_the_start():
    """error out-of-bounds: reads up to 4 B before the start of a 4 KiB"""
    _, values = filled(1024, 4096)
    own(one, [values], read(values - 4, 1025))


def a_wild_store():
    """error out-of-bounds: past the end of a 1 KiB block .*, inside a 2 KiB block"""
    table, _, victim = neighbours(1024, 4096, 2048)
    own(one, [table], write(table + 40), write(victim + 100))


def a_store_into_free_bytes():
    """error out-of-bounds: Those bytes are free in the pool"""
    (table,) = neighbours(1024)
    own(one, [table], write(table + 40), write(table + 90_000))


def an_overrun_into_an_argument():
    """warning out-of-bounds: 512 B past the end .* given that block too"""
    out, values = filled(4096, 4096)
    own(one, [out, values], write(out, 1152, pc=16), read(values + 2048, 512, pc=32))


def a_load_that_spills_into_the_unwritten_output():
    """warning out-of-bounds: reads up to 112 B past the end .* given that block too"""
    values, out = neighbours(4096, 4096)
    own(one, [values], write(values, 1024))
    own(one, [out, values], read(values, 1052, pc=16), write(out, 1024, pc=32))


def one_instruction_for_two_arguments():
    first, last = filled(4096, 4096)
    own(one, [first, last], write(first, 2048, pc=16), read(last, 1024, pc=32))
    own(one, [first, last], write(first, 1100, pc=16))


def a_library_reads_padding():
    (values,) = filled(4004)
    library(one, [values], read(values, 251, 16))


def a_library_writes_padding():
    """warning out-of-bounds: multiply writes up to 12 B past"""
    (values,) = filled(4004)
    library(one, [values], write(values, 251, 16))


def an_atomic_on_the_last_half_word():
    (halves,) = filled(14)
    own(one, [halves], atomic(halves, 4))


def a_pointer_to_the_end():
    (values,) = filled(4000)
    own(one, [values + 4000], read(values, 1000))
    values, _ = filled(4096, 4096)
    own(one, [values + 4096], read(values, 1024))


def an_overrun_of_a_range_with_an_end():
    """error out-of-bounds: 4 B past the end"""
    (values,) = filled(4096)
    own(one, [values, values + 4096], read(values, 1025))


def a_pointer_on_the_device():
    table, values = filled(512, 4096, at=real_slab())
    store_pointer(table, values)
    own(one, [table], read(table, size=8), write(values, 1024))


def an_overrun_through_a_pointer_on_the_device():
    """error out-of-bounds: past the end of a 3.906 KiB block"""
    table, values = filled(512, 4000, at=real_slab())
    store_pointer(table, values)
    own(one, [table], read(table, size=8), write(values, 1001))


def a_stale_pointer_on_the_device():
    """error use-after-free: own reads a 4 KiB block .* after it was freed"""
    table, _, values = filled(512, 512, 4096, at=real_slab())
    store_pointer(table, values)
    give_back(values, 4096)
    own(one, [table], read(table, size=8), read(values, 64))


def a_free_while_a_pointer_on_the_device_is_followed():
    """error free-race: Thread .* of own reads 4 bytes"""
    table, values = filled(512, 4096, at=real_slab())
    store_pointer(table, values)
    own(other, [table], read(table, size=8), read(values, 64))
    give_back(values, 4096)
    second(one, [take(values, 4096)], write(values, 1024))


def rows_that_were_left_out():
    r"""warning uninitialized-read: reads 1 KiB .* Unwritten bytes: 1,024 to 2,048\. .* thread block \(4,"""
    (rows,) = neighbours(4096)
    own(one, [rows], write(rows, 256), write(rows + 2048, 512))
    library(one, [rows], read(rows, 1024))


def a_sum_into_fresh_memory():
    """warning uninitialized-read: own reads 4 B"""
    (total,) = neighbours(4)
    own(one, [total], atomic(total, 100, step=0))


def an_exchange_with_fresh_memory():
    (flag,) = neighbours(4)
    own(one, [flag], atomic(flag, 100, step=0, unused=15), read(flag))


def a_wide_load_that_uses_only_what_is_there():
    (items,) = neighbours(1020, at=real_slab())
    own(one, [items], write(items, 64, size=4, step=16), write(items + 8, 64, size=4, step=16))
    second(one, [items], read(items, 64, size=16, unused=0xF0F0))


def a_read_of_what_the_launch_wrote():
    (scratch,) = neighbours(4096)
    own(one, [scratch], write(scratch, 512), read(scratch, 512))


def a_read_of_what_others_wrote_in_turns():
    (matrix,) = neighbours(4096)
    cu.call("cuMemsetD8_v2", matrix, 0, 2048), cu.call("cuCtxSynchronize")
    for column in (0, 4):
        own(one, [matrix], write(matrix + 2048 + column, 256, step=8))
    own(one, [matrix], read(matrix, 1024))


def a_read_of_what_was_written_unseen():
    (result,) = neighbours(4096)
    own(one, [result])  # as through a tensor map
    second(one, [result], read(result, 1024))


def a_gather_from_the_rows_that_a_scatter_wrote():
    (table,) = neighbours(65536)
    rows = [table + 64 * n * n for n in range(20)]
    own(one, [table], *(write(row, 4) for row in rows))
    second(one, [table], *(read(row, 4) for row in rows[1:]))


def a_download_of_rows_with_their_padding():
    """warning uninitialized-read: a flat copy reads .* of padding"""
    (rows,), host = neighbours(4096), ctypes.create_string_buffer(4096)
    own(one, [rows], write(rows, 8, size=256, step=512))
    cu.call("cuStreamSynchronize", one)
    cu.call("cuMemcpyDtoH_v2", cu.address_of(host), rows, 4096)


def slices_that_overlap():
    """error data-race: writes bytes 2,044 to 4,096.* writes bytes 0 to 2,048"""
    (table,) = filled(4096)
    own(one, [table], write(table, 512))
    own(other, [table], write(table + 2044, 513))


def slices_that_touch():
    # The guess from the arguments is a race: the memset covers the byte that the kernel is given.
    (table,) = filled(4096)
    cu.call("cuMemsetD8Async", table + 1024, 0, 1024, one)
    own(other, [table + 1024], write(table + 2048, 512))


def columns_that_interleave():
    (matrix,) = filled(65536)
    own(one, [matrix], write(matrix, 600, 52, 100))
    own(other, [matrix], write(matrix + 52, 600, 48, 100))


def columns_that_overlap():
    """error data-race: 48 of every 100"""
    (matrix,) = filled(65536)
    own(one, [matrix], write(matrix, 600, 56, 100))
    own(other, [matrix], write(matrix + 52, 600, 48, 100))


def scatters_that_interleave():
    (table,) = filled(65536)
    for stream, shift in ((one, 0), (other, 4)):
        own(stream, [table], *(write(table + 64 * n * n + shift) for n in range(20)))


def a_gather_from_what_is_being_written():
    """error data-race: reads some of bytes"""
    (table,) = filled(65536)
    own(one, [table], write(table + 2048, 8192))
    second(other, [table], *(read(table + 64 * n * n) for n in range(20)))


def counts_from_two_streams():
    (total,) = filled(4)
    for stream in (one, other):
        own(stream, [total], atomic(total, 8, step=0))


def halves_of_a_block_too_large_to_follow_by_the_byte():
    table = cu.malloc(1 << 33, at=0x5000_0000_0000)
    own(one, [table], write(table, 64, step=8))
    own(other, [table], write(table + 4, 64, step=8))


def an_overrun_in_a_graph():
    """error out-of-bounds: past the end"""
    out, _ = neighbours(4096, 4096)
    with capture(one) as graph:
        own(one, [out], write(out, 1025))
    graph.launch(one)


def a_graph_whose_kernels_each_have_their_own_blocks():
    """warning uninitialized-read: second reads 2 KiB"""
    (values,), (half,), (total,) = filled(2048), neighbours(4096), neighbours(4)
    with capture(one) as graph:
        own(one, [half, values], read(values, 512), write(half, 512))
        second(one, [total, half], read(half, 1024), write(total))
    graph.launch(one)


def a_graph_that_races_with_a_stream():
    """error data-race: writes bytes 1,024 to 1,028"""
    (table,) = filled(4096)
    with capture(one) as graph:
        own(one, [table], write(table, 512))
    graph.launch(one)
    second(other, [table], write(table + 1024))


def a_graph_beside_a_copy_of_other_bytes():
    (table,) = filled(4096)
    with capture(one) as graph:
        own(one, [table + 1024], write(table, 256))
    graph.launch(one)
    cu.call("cuMemsetD8Async", table + 1024, 0, 1024, other)


for name, function in list(vars().items()):
    if getattr(function, "__module__", "") == "__main__" and name.count("_") > 1:
        function()
        cu.call("cuCtxSynchronize")
