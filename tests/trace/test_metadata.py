import subprocess
import sys

import pytest

from allotrace.trace.metadata import Device, Meta


def test_absent_keys_take_defaults_and_unknown_keys_are_ignored():
    text = '{"pid": 7, "later": [NaN, 18446744073709551615], "devices": [{"index": 1, "later": null}]}'
    assert Meta.from_json(text) == Meta(pid=7, devices=[Device(1)])


def test_a_lone_surrogate_becomes_a_question_mark():
    written = Meta(command=["caf\udce9", "\U0001f600"], settings={"k": "\ud800"})
    assert Meta.from_json(written.to_json().encode()) == Meta(command=["caf?", "\U0001f600"], settings={"k": "?"})


@pytest.mark.parametrize("value", ["true", "1.0", '"1"', "null", str(1 << 63), str(-1 << 63), "9" * 400], ids=range(7))
def test_a_value_of_the_wrong_type_is_named(value):
    with pytest.raises(ValueError, match=r"devices\[0\]\.total_bytes"):
        Meta.from_json(f'{{"devices": [{{"total_bytes": {value}}}]}}')


def test_the_recording_api_does_not_import_the_libraries_that_read_and_report():
    code = "import sys, allotrace; allotrace.record, allotrace.mark, allotrace.open; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "allotrace.trace.metadata" in modules and not {"msgspec", "jinja2", "flatbuffers"} & set(modules)
