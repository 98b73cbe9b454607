// Written by tools/generate_native.py. The Python declarations explain each name.
#pragma once

#include "generated/schema.hpp"

namespace allotrace::models {

constexpr uint64_t kUnset = 18446744073709551615u;

enum class Kind : uint8_t {
  Allocate = 0,
  Release = 1,
  Trim = 2,
  Hold = 3,
  Drop = 4,
};

enum class Reason : uint8_t {
  Unknown = 0,
  CardFull = 1,
  PoolLimit = 2,
  TooLarge = 3,
  ArenaFull = 4,
};

enum class ChangeKind : uint8_t {
  Room = 0,
  Build = 1,
  Destroy = 2,
  Max = 3,
  UpstreamLimit = 4,
  LiveLimit = 5,
  Slab = 6,
  IdleSlab = 7,
  Place = 8,
  Settle = 9,
  Trim = 10,
};

struct __attribute__((packed)) Request {
  static constexpr uint64_t kLayout = 1240580022;
  Row row = -1;
  Kind kind = Kind::Allocate;
  bool may_fail = {};
  StreamId stream = -1;
  StreamId handle = -1;
  int32_t partner = -1;
  uint64_t size = {};
};
static_assert(sizeof(Request) == 26);
static_assert(offsetof(Request, row) == 0);
static_assert(offsetof(Request, kind) == 4);
static_assert(offsetof(Request, may_fail) == 5);
static_assert(offsetof(Request, stream) == 6);
static_assert(offsetof(Request, handle) == 10);
static_assert(offsetof(Request, partner) == 14);
static_assert(offsetof(Request, size) == 18);

struct __attribute__((packed)) Change {
  static constexpr uint64_t kLayout = 2836344393;
  int32_t request = -1;
  ChangeKind kind = ChangeKind::Room;
  int32_t allocator = -1;
  StreamId stream = -1;
  StreamId handle = -1;
  bool is_small = {};
  uint64_t address = {};
  uint64_t size = {};
};
static_assert(sizeof(Change) == 34);
static_assert(offsetof(Change, request) == 0);
static_assert(offsetof(Change, kind) == 4);
static_assert(offsetof(Change, allocator) == 5);
static_assert(offsetof(Change, stream) == 9);
static_assert(offsetof(Change, handle) == 13);
static_assert(offsetof(Change, is_small) == 17);
static_assert(offsetof(Change, address) == 18);
static_assert(offsetof(Change, size) == 26);

struct __attribute__((packed)) Call {
  static constexpr uint64_t kLayout = 838631463;
  int32_t request = -1;
  int32_t allocator = -1;
  Op op = Op::Call;
  StreamId stream = -1;
  int32_t cuda_event = -1;
  uint64_t address = {};
  uint64_t size = {};
  Memory memory = Memory::Unknown;
  uint32_t flags = {};
  int16_t result = {};
  int64_t value = {};
};
static_assert(sizeof(Call) == 48);
static_assert(offsetof(Call, request) == 0);
static_assert(offsetof(Call, allocator) == 4);
static_assert(offsetof(Call, op) == 8);
static_assert(offsetof(Call, stream) == 9);
static_assert(offsetof(Call, cuda_event) == 13);
static_assert(offsetof(Call, address) == 17);
static_assert(offsetof(Call, size) == 25);
static_assert(offsetof(Call, memory) == 33);
static_assert(offsetof(Call, flags) == 34);
static_assert(offsetof(Call, result) == 38);
static_assert(offsetof(Call, value) == 40);

struct __attribute__((packed)) Failure {
  static constexpr uint64_t kLayout = 508210037;
  int32_t request = -1;
  Reason reason = Reason::Unknown;
  int64_t free_bytes = {};
};
static_assert(sizeof(Failure) == 13);
static_assert(offsetof(Failure, request) == 0);
static_assert(offsetof(Failure, reason) == 4);
static_assert(offsetof(Failure, free_bytes) == 5);

struct Level {
  static constexpr uint64_t kLayout = 2346764624;
  static constexpr size_t kCapacity = 8;
  char name[16] = {};
  uint64_t options[8] = {};
  int32_t allocator = -1;
};
static_assert(sizeof(Level) == 88);
static_assert(offsetof(Level, name) == 0);
static_assert(offsetof(Level, options) == 16);
static_assert(offsetof(Level, allocator) == 80);

struct Setting {
  static constexpr uint64_t kLayout = 3236057520;
  uint64_t capacity = {};
  StreamId default_stream = -1;
  bool logs = {};
};
static_assert(sizeof(Setting) == 16);
static_assert(offsetof(Setting, capacity) == 0);
static_assert(offsetof(Setting, default_stream) == 8);
static_assert(offsetof(Setting, logs) == 12);

struct Totals {
  static constexpr uint64_t kLayout = 1681390509;
  uint64_t peak_reserved = {};
  uint64_t peak_card = {};
  uint64_t driver_calls = {};
  uint64_t syncs = {};
  uint64_t least_room = {};
  uint64_t most_room = {};
  uint64_t least_arena = {};
};
static_assert(sizeof(Totals) == 56);
static_assert(offsetof(Totals, peak_reserved) == 0);
static_assert(offsetof(Totals, peak_card) == 8);
static_assert(offsetof(Totals, driver_calls) == 16);
static_assert(offsetof(Totals, syncs) == 24);
static_assert(offsetof(Totals, least_room) == 32);
static_assert(offsetof(Totals, most_room) == 40);
static_assert(offsetof(Totals, least_arena) == 48);

struct MergedColumn {
  static constexpr uint64_t kLayout = 645940986;
  const void* of_rows = {};
  const void* of_calls = {};
  int64_t stride = {};
  void* merged = {};
  int64_t width = {};
};
static_assert(sizeof(MergedColumn) == 40);
static_assert(offsetof(MergedColumn, of_rows) == 0);
static_assert(offsetof(MergedColumn, of_calls) == 8);
static_assert(offsetof(MergedColumn, stride) == 16);
static_assert(offsetof(MergedColumn, merged) == 24);
static_assert(offsetof(MergedColumn, width) == 32);

}  // namespace allotrace::models
