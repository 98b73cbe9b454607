// Written by tools/generate_native.py. The Python declarations explain each name.
#pragma once

#include "generated/schema.hpp"

namespace allotrace {

enum class Status : uint8_t {
  Ok = 0,
  OutOfMemory = 1,
  WrongLayout = 2,
  Failed = 3,
};

enum class Trust : uint8_t {
  Doubtful = 0,
  Likely = 1,
  Sure = 2,
};

enum class Reach : uint8_t {
  Range = 0,
  WholeRange = 1,
  Exact = 2,
  Indexed = 3,
  Covering = 4,
  Base = 5,
  SlicedBase = 6,
  Interior = 7,
  Unknown = 8,
};

enum class Basis : uint8_t {
  Call = 0,
  Replaced = 1,
  Seen = 2,
  SeenInPart = 3,
};

enum class Hazard : uint8_t {
  Data = 0,
  Free = 1,
  Alloc = 2,
  Reuse = 3,
};

enum class Standing : uint8_t {
  Due = 0,
  Open = 1,
  Counted = 2,
};

struct EventColumns {
  static constexpr uint64_t kLayout = 1991257629;
  uint64_t layout;
  int64_t count;
  const int64_t* time;
  const int64_t* duration;
  const Op* op;
  const int32_t* name;
  const int32_t* label;
  const int32_t* thread;
  const int16_t* device;
  const int32_t* stream;
  const int32_t* cuda_event;
  const int32_t* graph;
  const int16_t* result;
  const uint32_t* flags;
  const int16_t* pool;
  const int16_t* within;
  const int32_t* block;
  const uint64_t* address;
  const uint64_t* size;
  const Memory* memory;
  const uint64_t* source;
  const Memory* source_memory;
  const int64_t* value;
  const int32_t* stack;
  const int32_t* origin;
};

struct Table {
  static constexpr uint64_t kLayout = 2107712124;
  void* data = {};
  int64_t count = {};
  uint64_t layout = {};
};
static_assert(sizeof(Table) == 24);
static_assert(offsetof(Table, data) == 0);
static_assert(offsetof(Table, count) == 8);
static_assert(offsetof(Table, layout) == 16);

struct Outputs {
  static constexpr uint64_t kLayout = 373204039;
  static constexpr size_t kCapacity = 8;
  int64_t count = {};
  Table tables[8] = {};
};
static_assert(sizeof(Outputs) == 200);
static_assert(offsetof(Outputs, count) == 0);
static_assert(offsetof(Outputs, tables) == 8);

struct __attribute__((packed)) Pointer {
  static constexpr uint64_t kLayout = 1876076917;
  Row row = -1;
  uint64_t address = {};
  uint16_t offset = {};
  uint16_t parameter = {};
  uint16_t parameter_size = {};
  Memory memory = Memory::Unknown;
  uint8_t flags = {};
};
static_assert(sizeof(Pointer) == 20);
static_assert(offsetof(Pointer, row) == 0);
static_assert(offsetof(Pointer, address) == 4);
static_assert(offsetof(Pointer, offset) == 12);
static_assert(offsetof(Pointer, parameter) == 14);
static_assert(offsetof(Pointer, parameter_size) == 16);
static_assert(offsetof(Pointer, memory) == 18);
static_assert(offsetof(Pointer, flags) == 19);

struct __attribute__((packed)) Block {
  static constexpr uint64_t kLayout = 293005685;
  Row alloc = -1;
  Row free = -1;
  Row reclaim = -1;
  BlockId parent = -1;
  uint8_t depth = {};
  bool has_children = {};
  bool freed_by_call = {};
  bool awaits_remap = {};
};
static_assert(sizeof(Block) == 20);
static_assert(offsetof(Block, alloc) == 0);
static_assert(offsetof(Block, free) == 4);
static_assert(offsetof(Block, reclaim) == 8);
static_assert(offsetof(Block, parent) == 12);
static_assert(offsetof(Block, depth) == 16);
static_assert(offsetof(Block, has_children) == 17);
static_assert(offsetof(Block, freed_by_call) == 18);
static_assert(offsetof(Block, awaits_remap) == 19);

struct __attribute__((packed)) Handover {
  static constexpr uint64_t kLayout = 3781883646;
  BlockId tenant = -1;
  BlockId previous = -1;
};
static_assert(sizeof(Handover) == 8);
static_assert(offsetof(Handover, tenant) == 0);
static_assert(offsetof(Handover, previous) == 4);

struct __attribute__((packed)) Extent {
  static constexpr uint64_t kLayout = 3259121418;
  uint64_t start = {};
  uint64_t end = {};
  BlockId block = -1;
  uint8_t depth = {};
};
static_assert(sizeof(Extent) == 21);
static_assert(offsetof(Extent, start) == 0);
static_assert(offsetof(Extent, end) == 8);
static_assert(offsetof(Extent, block) == 16);
static_assert(offsetof(Extent, depth) == 20);

struct __attribute__((packed)) Access {
  static constexpr uint64_t kLayout = 1933969403;
  Row row = -1;
  BlockId block = -1;
  uint64_t start = {};
  uint64_t end = {};
  int32_t stride = -1;
  Reach reach = Reach::Range;
  bool writes = {};
  Trust trust = Trust::Doubtful;
  Basis basis = Basis::Call;
};
static_assert(sizeof(Access) == 32);
static_assert(offsetof(Access, row) == 0);
static_assert(offsetof(Access, block) == 4);
static_assert(offsetof(Access, start) == 8);
static_assert(offsetof(Access, end) == 16);
static_assert(offsetof(Access, stride) == 24);
static_assert(offsetof(Access, reach) == 28);
static_assert(offsetof(Access, writes) == 29);
static_assert(offsetof(Access, trust) == 30);
static_assert(offsetof(Access, basis) == 31);

struct __attribute__((packed)) Strides {
  static constexpr uint64_t kLayout = 812321823;
  uint64_t width = {};
  uint64_t height = {};
  uint64_t depth = {};
  uint64_t pitch = {};
  uint64_t slice = {};
};
static_assert(sizeof(Strides) == 40);
static_assert(offsetof(Strides, width) == 0);
static_assert(offsetof(Strides, height) == 8);
static_assert(offsetof(Strides, depth) == 16);
static_assert(offsetof(Strides, pitch) == 24);
static_assert(offsetof(Strides, slice) == 32);

struct __attribute__((packed)) Pair {
  static constexpr uint64_t kLayout = 3020544950;
  Hazard hazard = Hazard::Data;
  BlockId block = -1;
  int32_t first = -1;
  int32_t second = -1;
  Row first_row = -1;
  Row second_row = -1;
  bool order_unknown = {};
  bool exposed = {};
  bool before_allocation = {};
  Standing standing = Standing::Due;
};
static_assert(sizeof(Pair) == 25);
static_assert(offsetof(Pair, hazard) == 0);
static_assert(offsetof(Pair, block) == 1);
static_assert(offsetof(Pair, first) == 5);
static_assert(offsetof(Pair, second) == 9);
static_assert(offsetof(Pair, first_row) == 13);
static_assert(offsetof(Pair, second_row) == 17);
static_assert(offsetof(Pair, order_unknown) == 21);
static_assert(offsetof(Pair, exposed) == 22);
static_assert(offsetof(Pair, before_allocation) == 23);
static_assert(offsetof(Pair, standing) == 24);

struct __attribute__((packed)) OrderWindow {
  static constexpr uint64_t kLayout = 3002544190;
  Row first_new = -1;
  bool is_last = {};
  bool has_several_devices = {};
};
static_assert(sizeof(OrderWindow) == 6);
static_assert(offsetof(OrderWindow, first_new) == 0);
static_assert(offsetof(OrderWindow, is_last) == 4);
static_assert(offsetof(OrderWindow, has_several_devices) == 5);

}  // namespace allotrace
