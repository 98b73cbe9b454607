"""A watched launch's real ranges, on the address map and in the details."""

import numpy as np
import pytest
from paths import TESTS

from allotrace.analysis import Severity
from allotrace.viewer.session import navigation


def test_the_map_shows_what_a_launch_read_and_wrote_and_the_details_list_it(viewer):
    viewer.open(TESTS / "data/recordings/kernels/unmasked_tail_store-bug.arrow")
    analysis, session, pane = viewer.parts.analysis, viewer.session, viewer.plots.addresses
    finding = analysis.findings[0]
    launch, (out, victim) = finding.ops[0].event, finding.blocks
    session.select(launch, out)
    pane.set_positions(0, 128 << 10)
    viewer.settle()

    def bytes_painted(colour, side):
        column = round(pane.x_of_row(viewer.parts, launch)) + 4 * side
        heights = np.flatnonzero(viewer.painted(pane, colour)[:, column])
        return pane.position_at(heights.max()), pane.position_at(heights.min())

    size, pixel = analysis.blocks.size[out], (128 << 10) / pane.height()
    assert bytes_painted(session.theme.severity(Severity.ERROR), 1) == pytest.approx(
        (size, size + 96 * 512), abs=4 * pixel
    )
    assert bytes_painted(session.theme.text, -1)[0] == pytest.approx(0, abs=4 * pixel)
    text = viewer.window.details.toPlainText()
    assert "Reads bytes 0 to 33,280 of a 32.5 KiB block" in text and "Writes some of bytes 0 to 15,872" in text
    assert launch in session.selection.life.uses and victim != out


def test_a_finding_shows_the_kernels_own_line(viewer):
    viewer.open(TESTS / "data/recordings/kernels/unmasked_tail_store-bug.arrow")
    navigation.show_finding(viewer.session, viewer.parts.analysis.findings[0])
    viewer.settle()
    assert "unmasked_tail_store.py:18 in double_rows" in viewer.window.details.toPlainText()
