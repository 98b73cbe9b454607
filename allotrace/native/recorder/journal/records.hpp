// The journal's records. trace/journal/reader.py reads them. Each is one slot, so that NumPy can read a journal as a
// table.
#pragma once

#include <cstddef>

#include "schema.hpp"

namespace allotrace {

constexpr size_t kSlotBytes = 96;
constexpr uint32_t kJournalVersion = 1;

// A slot's type is written last, so a killed writer leaves Empty slots and never half a record.
enum class SlotType : uint8_t { Empty, Header, Event, Pointers, Shape, Text, Frame, NoisySlot };

struct alignas(8) Slot {
  SlotType type;
  uint8_t bytes[kSlotBytes - 1];
};

// The slots from `kept` up to the start of `chunk` are not to be read. Both change in one store.
struct alignas(8) Cut {
  uint32_t kept = 0, chunk = 0;
};

struct HeaderSlot {
  SlotType type = SlotType::Header;
  char magic[11] = "allotrace\n";
  uint32_t version = kJournalVersion;
  int64_t started = 0;  // ns since the Unix epoch
  int32_t sealed = 0;   // the recording was stopped in good order
  int32_t error = 0;    // the errno that cut it short
  int64_t lost = 0;     // events that came after that
  int64_t cap = 0;      // in bytes. The rest is used only under a cap; see size_cap.hpp
  Cut cut;
  int64_t before_cut = 0;  // how many events there were, the kept ones included
};

struct EventSlot {
  SlotType type = SlotType::Event;
  Op op = Op::Call;
  Memory memory = Memory::Unknown, source_memory = Memory::Unknown;
  int16_t device = 0, result = kPending;
  int64_t time = 0, duration = 0;
  int32_t name = 0, label = 0, thread = 0;
  int32_t stream = kNone, cuda_event = kNone, graph = kNone, stack = kNone, origin = kNone;
  uint32_t flags = 0;
  int16_t pool = 0, within = 0;
  uint64_t address = 0, size = 0, source = 0;
  int64_t value = 0;
};

struct PointerWord {
  uint64_t address;
  uint16_t offset, parameter, parameter_size;
  Memory memory;
  uint8_t flags;
};

struct PointersSlot {
  static constexpr size_t kCapacity = 5;
  SlotType type = SlotType::Pointers;
  uint8_t count = 0;
  uint32_t back = 0;  // how many slots before this one its event lies
  PointerWord words[kCapacity] = {};
};

struct Shape {
  int64_t width = 0, height = 0, depth = 0, pitch = 0, slice = 0, source_pitch = 0, source_slice = 0;
};

struct ShapeSlot {
  SlotType type = SlotType::Shape;
  uint32_t back = 0;
  Shape shape;
};

// A piece of a text; pieces with the same id follow each other. A note is a text of the form "key\0value".
struct TextSlot {
  static constexpr size_t kCapacity = kSlotBytes - 8;
  SlotType type = SlotType::Text;
  uint8_t length = 0;
  bool is_note = false;
  int32_t id = 0;
  char text[kCapacity] = {};
};

// A stack is its innermost frame; `parent` leads outwards. A native frame has no function, and an offset for a line.
struct FrameSlot {
  SlotType type = SlotType::Frame;
  bool is_native = false;
  int32_t id = 0, parent = kNone, file = 0, function = 0;
  int64_t line = 0;
};

struct NoisySlotSlot {
  SlotType type = SlotType::NoisySlot;
  int32_t label = 0, parameter = 0, offset = 0;
};

static_assert(sizeof(Slot) == kSlotBytes && sizeof(EventSlot) == kSlotBytes && sizeof(PointersSlot) <= kSlotBytes);

}  // namespace allotrace
