"""Writes the C++ headers in allotrace/native/generated from the enums and records that Python declares.

The headers are checked in, since the build has no NumPy. Run `make generate` after changing a declaration.
"""

from collections.abc import Iterable
from enum import Enum, IntFlag
from pathlib import Path
from typing import Any

import numpy as np

from allotrace.analysis.access import accesses, copy_ranges, happens_before, kernel_signatures
from allotrace.native import bridge
from allotrace.native.layout import Field, declaration_of, layout_id
from allotrace.replay import interleave, requests
from allotrace.replay.gpu import kernels, loop, steps
from allotrace.replay.models import backend
from allotrace.trace import block_lives, events, schema, side_tables
from allotrace.trace.journal import records

FOLDER = Path(__file__).parents[1] / "allotrace/native/generated"


def camel(name: str) -> str:
    return name.title().replace("_", "")


def cpp_type(field: Field) -> str:
    dtype = np.dtype(field.dtype)
    if field.cpp_type or field.enum:
        return field.cpp_type or getattr(field.enum, "__name__", "")
    return declaration_of(dtype).name if dtype.names else "bool" if dtype.kind == "b" else f"{dtype.name}_t"


def cpp_default(field: Field) -> str:
    if field.enum:
        return f"{field.enum.__name__}::{camel(field.enum(field.default).name)}"
    return str(field.default or "{}")


def constant(kind: str, name: str, value: int) -> str:
    return f"constexpr {kind} {name} = {value}{'u' if value >= 1 << 63 else ''};"


def enum(members: type[Enum]) -> str:
    lines = "".join(f"  {camel(member.name)} = {member.value},\n" for member in members)
    return f"enum class {members.__name__} : uint8_t {{\n{lines}}};"


def constants(namespace: str, kind: str, members: Iterable[Enum | IntFlag]) -> str:
    lines = "".join(constant(kind, camel(member.name or ""), member.value) + "\n" for member in members)
    return f"namespace {namespace} {{\n{lines}}}  // namespace {namespace}"


def struct(dtype: np.dtype[Any]) -> str:
    """With assertions, so that a compiler that lays it out differently refuses it."""
    name, fields = declaration_of(dtype)
    # Not `#pragma pack`, under which a reference could bind to a misaligned member.
    lines = [f"struct {'' if dtype.isalignedstruct else '__attribute__((packed)) '}{name} {{"]
    lines.append(f"  static constexpr uint64_t kLayout = {layout_id(dtype)};")
    lines += [f"  static constexpr size_t kCapacity = {field.length};" for field in fields.values() if field.length][
        -1:
    ]
    for member, field in fields.items():
        extent = f"[{field.length}]" if field.length else ""
        lines.append(f"  {cpp_type(field)} {member}{extent} = {cpp_default(field)};")
    lines += ["};", f"static_assert(sizeof({name}) == {dtype.itemsize});"]
    offsets = (dtype.fields or {}).items()
    return "\n".join(lines + [f"static_assert(offsetof({name}, {member}) == {at[1]});" for member, at in offsets])


def columns(dtype: np.dtype[Any]) -> str:
    name, fields = declaration_of(dtype)
    lines = [f"struct {name} {{", f"  static constexpr uint64_t kLayout = {layout_id(dtype)};"]
    lines += ["  uint64_t layout;", "  int64_t count;"]
    return "\n".join([*lines, *(f"  const {cpp_type(field)}* {member};" for member, field in fields.items()), "};"])


def header(namespace: str, includes: list[str], *parts: str) -> str:
    start = "// Written by tools/generate_native.py. The Python declarations explain each name.\n#pragma once"
    included = "\n".join(f"#include {name}" for name in includes)
    return "\n\n".join([start, included, f"namespace {namespace} {{", *parts, f"}}  // namespace {namespace}\n"])


def headers() -> dict[str, str]:
    base = ['"generated/schema.hpp"']
    return {
        "schema.hpp": header(
            "allotrace",
            ["<cstddef>", "<cstdint>"],
            "using Row = int32_t;\nusing BlockId = int32_t;\nusing StreamId = int32_t;\nusing TextId = int32_t;",
            constant("int32_t", "kNone", schema.NONE),
            constant("int16_t", "kPending", schema.PENDING),
            *map(enum, (schema.Op, schema.Memory)),
            constants("flag", "uint32_t", schema.Flag),
            constants("pointer_flag", "uint8_t", schema.PointerFlag),
            constant("int", "kListShift", schema.LIST_SHIFT),
            constants("footprint", "uint16_t", schema.Footprint),
            constants("watch", "uint8_t", schema.Watch),
            constants("result", "int16_t", schema.Result),
            f"constexpr int16_t kStickyResults[] = {{{', '.join(map(str, schema.STICKY_RESULTS))}}};",
        ),
        "journal.hpp": header(
            "allotrace",
            base,
            constant("size_t", "kSlotBytes", records.SLOT_BYTES),
            constant("size_t", "kChunkSlots", records.CHUNK_SLOTS),
            constant("size_t", "kGapChunks", records.GAP_CHUNKS),
            constant("uint32_t", "kCompactedVersion", records.COMPACTED_VERSION),
            enum(records.SlotType),
            enum(records.LockByte),
            *map(struct, (records.CUT, records.WORD, records.GEOMETRY, *records.STRUCTS.values())),
            *map(struct, side_tables.SIDE_TABLES.values()),
        ),
        "engine.hpp": header(
            "allotrace",
            base,
            *map(enum, (bridge.Status, kernel_signatures.Trust, accesses.Reach, accesses.Basis)),
            *map(enum, (happens_before.Hazard, happens_before.Standing)),
            columns(events.NATIVE_EVENT),
            *map(struct, (bridge.TABLE, bridge.OUTPUTS, schema.POINTER)),
            *map(struct, (block_lives.BLOCK, block_lives.HANDOVER, block_lives.EXTENT)),
            *map(struct, (accesses.ACCESS, copy_ranges.STRIDES, happens_before.PAIR, happens_before.ORDER_WINDOW)),
        ),
        "models.hpp": header(
            "allotrace::models",
            base,
            constant("uint64_t", "kUnset", backend.UNSET),
            *map(enum, (requests.Kind, requests.Reason, requests.ChangeKind)),
            *map(struct, (requests.REQUEST, requests.CHANGE, requests.CALL, requests.FAILURE)),
            *map(struct, (backend.LEVEL, backend.SETTING, backend.TOTALS, interleave.MERGED_COLUMN)),
        ),
        "gpu_replay.hpp": header(
            "allotrace::replay",
            base,
            "using Handle = uint64_t;\ntemplate <class Signature>\nusing Function = Signature*;",
            constant("size_t", "kTouched", kernels.TOUCHED),
            enum(steps.Action),
            *map(struct, (steps.STEP, steps.TOUCH, loop.LOOP_SETTING)),
        ),
    }


if __name__ == "__main__":
    for file, text in headers().items():
        if not (FOLDER / file).exists() or (FOLDER / file).read_text() != text:  # an unchanged one needs no new build
            (FOLDER / file).write_text(text)
