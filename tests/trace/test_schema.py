"""Python and C++ each spell out the trace's numbers and records. The compiler is asked whether they agree."""

import os
import re
import subprocess

from paths import ROOT

from allotrace.trace import schema
from allotrace.trace.events import COLUMNS
from allotrace.trace.journal import records

NATIVE = ROOT / "allotrace/native"


def camel(name):
    return name.title().replace("_", "")


def claims():
    yield f"kNone == {schema.NONE} && kPending == {schema.PENDING}"
    yield f"kSlotBytes == {records.SLOT_BYTES} && kJournalVersion == {records.JOURNAL_VERSION}"
    yield f"Chunk::kSlots == {records.CHUNK_SLOTS}"
    scopes = {"Op": schema.Op, "Memory": schema.Memory, "flag": schema.Flag, "SlotType": records.SlotType}
    for scope, members in scopes.items():
        yield from (f"int64_t({scope}::{camel(member.name)}) == {member.value}" for member in members)
    yield from (f"pointer_flag::{camel(flag.name)} == {flag.value}" for flag in list(schema.PointerFlag)[:2])

    slots = {f"{camel(kind.name)}Slot": layout for kind, layout in records.LAYOUTS.items()}
    for struct, dtype in {**slots, "PointerWord": records.WORD, "Pointer": schema.POINTER}.items():
        for name, (kind, offset) in dtype.fields.items():
            member = f"shape.{name}" if struct == "ShapeSlot" and name in schema.SHAPE.names else name
            member = {"kept": "cut.kept", "first_chunk": "cut.chunk"}.get(name, member)
            yield f"offsetof({struct}, {member}) == {offset} && sizeof({struct}{{}}.{member}) == {kind.itemsize}"
    for index, (name, dtype) in enumerate(COLUMNS.items(), 1):
        yield f"offsetof(Columns, {name}) == {8 * index} && sizeof(*Columns{{}}.{name}) == {dtype.itemsize}"


def test_cpp_has_every_number_and_layout_of_python():
    source = '#include "recorder/journal/journal.hpp"\n#include "engine/columns.hpp"\nusing namespace allotrace;\n'
    source += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims())
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{NATIVE}", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_cpp_has_no_operation_or_flag_that_python_lacks():
    header = (NATIVE / "schema.hpp").read_text()
    for pattern, members in {"enum class Op": schema.Op, "enum class Memory": schema.Memory}.items():
        names = re.findall(r"\w+", re.search(pattern + r" : uint8_t \{(.*?)\}", header, re.DOTALL)[1])
        assert names == [camel(member.name) for member in members]
    assert re.findall(r"uint32_t (\w+) = 1 <<", header) == [camel(flag.name) for flag in schema.Flag]
