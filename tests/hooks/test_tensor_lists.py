"""Which entries of PyTorch's lists of tensors the recorder takes to be in use."""

import pytest

from allotrace.trace.schema import LIST_SHIFT, Op, PointerFlag

pytestmark = pytest.mark.usefixtures("finished_here")

LAUNCHES = """
        import ctypes as c
        block, NATIVE = cu.malloc(4096), "_ZN2at6native12_GLOBAL__N_1"

        def launch(name, parameter, grid, *members):
            \"""Each member is a type, a length and its first values. Every address is set, as stale ones are.\"""
            class Struct(c.Structure):
                _fields_ = [(f"m{i}", kind * length) for i, (kind, length, _) in enumerate(members)]
            data = bytes(Struct(*(tuple(values) for _, _, values in members)))
            arguments = [[0], [0]]
            arguments[parameter] = list(memoryview(data).cast("Q"))
            kernels.append(cu.Kernel(name, *(8 * len(argument) for argument in arguments)))
            kernels[-1](0, *arguments, grid=grid)

        def addresses(count):
            return c.c_void_p, count, [block] * count

        def apply(struct, depth, capacity, between, tensors, chunks, index=c.c_uint8, blocks=320):
            table = (index, blocks, tensors + [9]), (c.c_int, blocks, chunks)
            last = [] if "Scalar" in struct else [(c.c_int, 1, [])]
            name = f"{NATIVE}25multi_tensor_apply_kernelINS1_{struct}Li{depth}EEEEEvT_"
            lengths = c.c_int64, capacity, [block] * capacity
            launch(name, 0, (len(tensors), 1), addresses(depth * capacity), lengths, *between, *table, *last)

        kernels, PLAIN = [], "18TensorListMetadataI"
"""


def entries(trace):
    """For each launch, the word, the list and whether it is resumed, of each entry in use."""
    return [
        [
            (offset // 8, flags >> LIST_SHIFT, bool(flags & PointerFlag.RESUMED))
            for offset, flags in trace.pointers_of(row)[["offset", "flags"]].tolist()
            if flags & PointerFlag.LISTED
        ]
        for row in trace.events.where(Op.LAUNCH)
    ]


def test_the_grid_selects_the_entries_of_each_layout(program):
    trace = program.record(f"""{LAUNCHES}
        apply(PLAIN, 2, 64, [], [0, 0, 1], [0, 1, 0])
        apply(PLAIN, 1, 110, [], [0, 1], [7, 0])
        apply(PLAIN, 2, 448, [], [0], [0], c.c_uint16, 2240)
        apply("32FusedOptimizerTensorListMetadataI", 4, 36, [addresses(36)], [0], [0])
        apply("28TensorListScalarListMetadataIf", 1, 96, [(c.c_float, 96, [])], [0, 1], [0, 0])
        apply("28TensorListScalarListMetadataIN3c107complexIdEE", 2, 60, [(c.c_double, 120, [])], [0], [0])
        cat = NATIVE + "19CatArrayBatchedCopyIfEEvPT_NS1_25CatArrInputTensorMetadataIfEE"
        launch(cat, 1, (9, 3), addresses(128), (c.c_uint, 256, []), (c.c_uint, 128, [4, 0, 4, 4]), (c.c_uint8, 160, []))
        launch("_ZN2at6native14lpnorm_cleanupIfEEvPKfNS0_19TensorListAddressesEi", 1, (2, 1), addresses(400))
    """)
    assert entries(trace) == [
        [(0, 0, False), (1, 0, False), (64, 1, False), (65, 1, False)],
        [(0, 0, True), (1, 0, False)],
        [(0, 0, False), (448, 1, False)],
        [(0, 0, False), (36, 1, False), (72, 2, False), (108, 3, False), (180, 5, False)],
        [(0, 0, False), (1, 0, False)],
        [(0, 0, False), (60, 1, False)],
        [(0, 0, False), (2, 0, False)],
        [(0, 0, False), (1, 0, False)],
    ]


def test_another_layout_has_no_entry_in_use(program):
    trace = program.record(f"""{LAUNCHES}
        apply(PLAIN, 2, 66, [], [0], [0])
        apply(PLAIN, 2, 64, [], [1, 2], [0, 0])
        apply(PLAIN, 2, 64, [], [0, 0], [0, 5])
        apply(PLAIN, 2, 64, [], list(range(65)), [])
        apply(PLAIN, 7, 64, [], [0], [0])
        launch("_ZN2at6native14lpnorm_cleanupIfEEvPKfNS0_19TensorListAddressesEi", 1, (401, 1), addresses(400))
        NATIVE = "_ZN4apex"
        apply(PLAIN, 2, 64, [], [0], [0])
    """)
    assert entries(trace) == [[]] * 7 and len(trace.pointers) > 7 * 64
