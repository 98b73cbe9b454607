"""Python declares the records, and C++ is generated from them. A library that was built for others refuses them."""

import runpy

import numpy as np
import pytest
from paths import ROOT, TESTS

from allotrace.analysis import Analysis
from allotrace.analysis.access import happens_before
from allotrace.analysis.access.accesses import ACCESS
from allotrace.analysis.access.happens_before import PAIR, Order
from allotrace.trace.journal.records import SLOT_BYTES, STRUCTS
from allotrace.trace.loading import load_trace


def test_the_generated_headers_are_up_to_date():
    generator = runpy.run_path(str(ROOT / "tools/generate_native.py"))
    on_disk = {path.name: path.read_text() for path in generator["FOLDER"].glob("*.hpp")}
    assert on_disk == generator["headers"](), "run `make generate`"


def test_every_journal_record_fits_in_a_slot():
    assert max(struct.itemsize for struct in STRUCTS.values()) == SLOT_BYTES


@pytest.fixture
def racy():
    analysis = Analysis(load_trace(TESTS / "data/recordings/default/cupy_missing_wait-bug.arrow"))
    assert len(analysis.order.pairs)
    return analysis


def variations(dtype):
    fields = dtype.descr
    return pytest.mark.parametrize(
        "other",
        [[*fields, ("extra", "u1")], [*fields[:-2], fields[-1], fields[-2]], [*fields[:-1], ("renamed", "u1")]],
        ids=["one more byte", "two fields swapped", "a field renamed"],
    )


@variations(ACCESS)
def test_an_input_of_another_layout_is_refused(racy, other):
    with pytest.raises(RuntimeError, match="built for other records"):
        Order(racy.events, racy.blocks, np.zeros(len(racy.accesses), other), racy.ranges.strides)


@variations(PAIR)
def test_an_output_of_another_layout_is_refused(racy, other, monkeypatch):
    monkeypatch.setattr(happens_before, "PAIR", np.dtype(other))
    with pytest.raises(RuntimeError, match="built for other records"):
        Order(racy.events, racy.blocks, racy.accesses, racy.ranges.strides)
