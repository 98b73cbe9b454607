"""Races through the operands in PyTorch's large structs, and the partial uses that must stay quiet."""

import pytest
from story import HOST, Story

from allotrace.trace.schema import LIST_SHIFT, PointerFlag

OWN = "at::native::(anonymous namespace)::"
COUNT = 1 << 16
FILL = "void at::native::vectorized_elementwise_kernel<4, F, std::array<char*, 1ul> >(int, F, std::array<char*, 1ul>)"
CAT = f"void {OWN}CatArrayBatchedCopy<float>(float*, {OWN}CatArrInputTensorMetadata<float, unsigned int, 64, 64>)"
SCATTER, GATHER = (
    f"void at::native::_scatter_gather_elementwise_kernel<8, at::native::_cuda_scatter_gather_internal_kernel<{way}"
    for way in ("true, float>>(int, F)", "false, float>>(int, F)")
)


def foreach(functor, struct="TensorListMetadata<3>"):
    return f"void {OWN}multi_tensor_apply_kernel<{OWN}{struct}, {OWN}{functor}, std::plus<float> >(M)"


ADD = foreach("BinaryOpListAlphaFunctor<c10::complex<float>, 3, 2, 2>")
ADAM = foreach("FusedAdamMathFunctor<float, 4, (at::native::ADAM_MODE)1, false>", "FusedOptimizerTensorListMetadata<4>")


class Program(Story):
    """Has a tensor that was filled long ago, and two streams."""

    def __init__(self, **meta):
        super().__init__(**meta)
        self.one, self.other = self.stream(), self.stream()
        self.tensor = self.take(self.pool("torch", "device"), 2 * COUNT, self.one)
        self.builder.add_record("tensors", len(self.builder) - 1, shape=f"bfloat16[{COUNT // 4}, 4]")
        self.memset(self.tensor, self.default)
        self.sync()

    def use(self, stream, kernel, parameter, offset, length, at=0, flags=0, **fields):
        word = self.tensor.address + at, offset, parameter, length, self.tensor.memory, flags
        self.launch(stream, kernel=kernel, pointers=[word], **fields)

    def fill(self, stream, count=COUNT, at=0):
        self.use(stream, FILL, 2, 0, 8, at, value=count)

    def listed(self, stream, kernel, number, at=0, flags=PointerFlag.NOISY_SLOT):
        flags |= PointerFlag.LISTED | number << LIST_SHIFT
        self.use(stream, kernel, int(kernel == CAT), 384 * number + 8, 3144, at, flags)


@pytest.mark.parametrize(
    ("kernel", "written", "read"),
    [
        (ADD, [2], [0, 1]),
        (ADAM, [0, 3], [1, 5]),
        (foreach("LpNormFunctor<float, (at::native::NormType)1, float, 1, 1, 0>"), [], [0]),
        (CAT, [], [0]),
    ],
    ids=["add", "adam", "norm", "cat"],
)
def test_a_listed_tensor_is_read_or_written_as_its_list_is(kernel, written, read):
    for number in written + read:
        program = Program()
        program.listed(program.one, kernel, number)
        program.listed(program.other, ADD, 0)
        assert program.alarms() == ["data-race"] * (number in written)
        program = Program()
        program.fill(program.one)
        program.listed(program.other, kernel, number)
        assert program.alarms() == ["data-race"]


def test_a_stale_entry_counts_for_nothing_and_hides_nothing():
    program = Program()
    program.free(program.tensor)
    program.use(program.one, ADD, 0, 8, 3144)
    assert program.alarms() == []
    program.listed(program.one, ADD, 0)
    assert [(finding.kind, finding.severity, finding.count) for finding in program.findings()] == [
        ("use-after-free", "error", 1)
    ]


@pytest.mark.parametrize(("version", "kernel"), [("3.0.0", ADD), ("2.11.0", foreach("NewFunctor<float, 3, 2, 2>"))])
def test_an_unknown_release_or_functor_is_passed_over(version, kernel):
    program = Program(versions={"torch": version})
    program.fill(program.one)
    program.listed(program.other, kernel, 2)
    assert program.alarms() == []


def test_views_of_one_bucket_race_only_with_what_holds_them():
    program = Program()
    program.fill(program.one, COUNT // 2)
    program.listed(program.other, ADD, 2, at=COUNT)
    program.listed(program.other, ADD, 2, flags=PointerFlag.RESUMED)
    assert program.alarms() == []
    program.fill(program.one, 16, at=COUNT + 64)
    assert program.alarms() == []
    program.sync()
    program.fill(program.one)
    program.listed(program.other, ADD, 2, at=COUNT)
    assert program.alarms() == ["data-race"]


@pytest.mark.parametrize(
    ("other_use", "expected"),
    [
        (lambda program: program.fill(program.one), ["data-race"]),
        (lambda program: program.memset(program.tensor, program.one), ["data-race"]),
        (lambda program: program.fill(program.one, COUNT // 2), []),
        (lambda program: program.copy(program.tensor, HOST, program.one, size=COUNT), []),
        (lambda program: program.use(program.one, SCATTER, 1, 632, 664, value=COUNT, size=COUNT), []),
    ],
    ids=["whole fill", "whole memset", "half fill", "half copy", "scatter"],
)
@pytest.mark.parametrize(("kernel", "offset"), [(SCATTER, 632), (GATHER, 656)], ids=["scatter", "gather"])
def test_an_indexed_operand_races_only_with_a_use_of_all_of_it(kernel, offset, other_use, expected):
    program = Program()
    other_use(program)
    program.use(program.other, kernel, 1, offset, 664, value=COUNT, size=COUNT)
    assert program.alarms() == expected


@pytest.mark.parametrize(
    ("kernel", "place", "expected"),
    [
        (GATHER, (1, 656, 664), ["free-race"]),
        (GATHER, (1, 400, 664), []),
        (GATHER, (1, 656, 672), []),
        (f"void {OWN}distribution_elementwise_grid_stride_kernel<F>(long, P, D, F)", (3, 408, 432), ["free-race"]),
        (f"void {OWN}distribution_elementwise_grid_stride_kernel<F>(long, P, D, F)", (3, 0, 432), []),
        ("void (anonymous namespace)::elementwise_kernel_with_index<int, F>(int, F, long*)", (1, 0, 24), []),
    ],
)
def test_a_lambda_s_word_counts_at_its_place_in_a_lambda_of_the_known_size(kernel, place, expected):
    program = Program()
    program.use(program.other, kernel, *place)
    program.free(program.tensor)
    program.take(program.tensor, 2 * COUNT, program.one)
    program.memset(program.tensor, program.one)
    assert program.alarms() == expected


@pytest.mark.parametrize(("declared", "expected"), [("double*", ["data-race"]), ("double**", [])])
def test_a_kernel_need_not_write_its_only_table_of_pointers(declared, expected):
    program = Program()
    program.use(program.one, f"solve_batched({declared})", 0, 0, 8)
    program.listed(program.other, CAT, 0)
    assert program.alarms() == expected
