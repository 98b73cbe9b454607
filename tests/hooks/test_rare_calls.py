"""Every driver call is accounted for, and the rarer ones give the order and the accesses that they promise."""

import re
import runpy

import fake_cuda
import numpy as np
import pytest
from paths import ROOT
from program import ops

from allotrace.analysis import Analysis
from allotrace.analysis.rules import data_race, uninitialized_read
from allotrace.trace.schema import Flag, Op

pytestmark = pytest.mark.usefixtures("finished_here")

CALLS = runpy.run_path(str(ROOT / "tools/cuda_calls.py"))
IDS = fake_cuda.callback_ids()


def test_every_decoder_names_a_real_callback():
    assert len(CALLS["decoded"]()) > 100
    assert CALLS["decoded"]() | CALLS["unknown_to_recorder"]()[0] <= IDS.keys()


def test_every_driver_call_is_decoded_or_passed_over_for_a_reason():
    driver = {name: number for name, (domain, number) in IDS.items() if domain == fake_cuda.DRIVER}
    assert CALLS["unexplained"](driver) == [fake_cuda.FUTURE_CALL]


PRELUDE = """
import struct
a, b, host, device = cu.stream(), cu.stream(), cu.words(*[0] * 8), cu.library().fake_set_device
EQUAL, AND, PROGRAMMATIC, COMPLETION = 1, 2, 7, 12
fill = lambda stream: cu.call("cuMemsetD8Async", block, 0, 64, stream)
wait_event = lambda: cu.call("cuStreamWaitEvent", b, e, 0)
write = lambda value: cu.call("cuStreamWriteValue32_v2", a, other, value, 0, layout="QQII")
wait = lambda value, mode: cu.call("cuStreamWaitValue32_v2", b, other, value, mode, layout="QQII")
kernel = cu.Kernel("fill", 8)
def launch(attribute):
    argument, attributes = cu.words(block), cu.words(attribute, e, *[0] * 7)
    config = ctypes.create_string_buffer(struct.pack("7IQQI", *[1] * 7, a, cu.address_of(attributes), 1))
    table = cu.words(cu.address_of(argument))
    cu.call("cuLaunchKernelEx", *map(cu.address_of, (config, kernel, table)), 0)
"""


def severities(program, rule, scenarios, last_call):
    """Runs them in one process, each on a block of its own, and gives the severity of each one's finding."""
    start = "e, other, block = cu.event(), cu.malloc(128), cu.malloc(64)"
    lines = [f"{start}; {scenario}; {last_call}; cu.call('cuCtxSynchronize')" for scenario in scenarios]
    analysis = Analysis(program.record(PRELUDE + "\n".join(lines)))
    found = {finding.blocks[0]: finding.severity for finding in rule.find(analysis)}
    return dict(zip(scenarios, map(found.get, np.flatnonzero(analysis.blocks.size == 64).tolist()), strict=True))


def test_what_orders_two_writes(program):
    expected = {
        "fill(a)": "error",
        "fill(a); cu.call(cu.FUTURE_CALL); cu.call(cu.FUTURE_CALL)": "note",
        'fill(a); cu.call("cuLaunchHostFunc_v2", a, 0, 0, 0)': None,
        'fill(a); cu.call("cuCtxSynchronize_v2", 0x1000)': None,
        'fill(a); cu.call("cuCtxSynchronize_v2", 0x1001)': "error",
        'fill(a); cu.call("cuMemFree_v2", cu.malloc(8))': None,
        'fill(a); device(1); cu.call("cuMemFree_v2", cu.malloc(8)); device(0)': "error",
        "launch(PROGRAMMATIC); wait_event()": None,
        "launch(COMPLETION); wait_event()": "warning",
        "fill(a); write(2); wait(6, AND)": None,
        "fill(a); write(5); wait(4, EQUAL)": "note",
        'fill(a); cu.call("cuIpcGetEventHandle", 0, e); wait_event()': "note",
    }
    assert severities(program, data_race, expected, "fill(b)") == expected
    assert [fake_cuda.FUTURE_CALL in notice for notice in program.trace().meta.notices] == [True]


def test_what_may_have_written_a_block(program):
    box = "p = cu.words(1, cu.address_of(host), 0, 0, 0, 1, block, 0, 0, 0, 64, 1, 1, 1)"
    part = "p = cu.words(8, 64, other + 32, other, block, 1)"
    expected = {
        "pass": "warning",
        "cu.call(cu.FUTURE_CALL)": "note",
        'cu.call("cuMemcpyWithAttributesAsync", block, cu.address_of(host), 64, 0, 0)': None,
        f'{box}; cu.call("cuMemcpy3DWithAttributesAsync", cu.address_of(p), 0, 0)': None,
        f'{part}; cu.call("cuMemBatchDecompressAsync", cu.address_of(p), 1, 0, 0, 0)': None,
        'cu.call("cuTensorMapReplaceAddress", 0, block); kernel(0, 0)': None,
        'cu.call("cuMulticastBindAddr_v2", 1, 0, 0, block, 64, 0)': None,
    }
    download = 'cu.call("cuMemcpyDtoH_v2", cu.address_of(host), block, 64)'
    assert severities(program, uninitialized_read, expected, download) == expected


def test_the_runtime_s_per_thread_forms_are_decoded_like_their_twins(program):
    stems = {re.sub(r"_v\d+$", "", name) for name in CALLS["decoded"]() if name.startswith("cuda")}
    names = [name for name in IDS if (match := re.fullmatch(r"(\w+)_pt(sz|ds)_v7000", name)) and match[1] in stems]
    trace = program.record(f"\nfor name in {names}: cu.call(name, *[0] * 8, result=1)")
    assert len(ops(trace)) == len(names) >= 11 and "call" not in ops(trace)
    assert trace.events.has(Flag.PER_THREAD, trace.events.where(Op.STREAM_CREATE)).all()
