// Written by tools/generate_native.py. The Python declarations explain each name.
#pragma once

#include "generated/schema.hpp"

namespace allotrace::replay {

using Handle = uint64_t;
template <class Signature>
using Function = Signature*;

constexpr size_t kTouched = 8;

enum class Action : uint8_t {
  Allocate = 0,
  Release = 1,
  Trim = 2,
  Hold = 3,
  Drop = 4,
  CreateStream = 5,
  DestroyStream = 6,
  SyncStream = 7,
  Wait = 8,
  Record = 9,
  SyncEvent = 10,
  DestroyEvent = 11,
  SyncDevice = 12,
  Copy = 13,
  Memset = 14,
  Prefetch = 15,
  Launch = 16,
};

struct __attribute__((packed)) Step {
  static constexpr uint64_t kLayout = 3423440572;
  Action action = Action::Allocate;
  Row row = -1;
  StreamId stream = -1;
  int32_t block = -1;
  uint64_t offset = {};
  uint64_t size = {};
  int32_t other = -1;
  uint64_t other_offset = {};
  bool option = {};
};
static_assert(sizeof(Step) == 42);
static_assert(offsetof(Step, action) == 0);
static_assert(offsetof(Step, row) == 1);
static_assert(offsetof(Step, stream) == 5);
static_assert(offsetof(Step, block) == 9);
static_assert(offsetof(Step, offset) == 13);
static_assert(offsetof(Step, size) == 21);
static_assert(offsetof(Step, other) == 29);
static_assert(offsetof(Step, other_offset) == 33);
static_assert(offsetof(Step, option) == 41);

struct __attribute__((packed)) Touch {
  static constexpr uint64_t kLayout = 3486109170;
  int32_t block = -1;
  uint64_t offset = {};
};
static_assert(sizeof(Touch) == 12);
static_assert(offsetof(Touch, block) == 0);
static_assert(offsetof(Touch, offset) == 4);

struct LoopSetting {
  static constexpr uint64_t kLayout = 2677851727;
  Function<int(Handle)> cuStreamSynchronize = {};
  Function<int(Handle, Handle, unsigned)> cuStreamWaitEvent = {};
  Function<int(Handle*, unsigned)> cuEventCreate = {};
  Function<int(Handle, Handle)> cuEventRecord = {};
  Function<int(Handle)> cuEventSynchronize = {};
  Function<int(Handle)> cuEventDestroy_v2 = {};
  Function<int()> cuCtxSynchronize = {};
  Function<int(uint64_t, uint64_t, size_t, Handle)> cuMemcpyAsync = {};
  Function<int(uint64_t, unsigned char, size_t, Handle)> cuMemsetD8Async = {};
  Function<int(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**)> cuLaunchKernel = {};
  Handle touch_kernel = {};
  Function<uint64_t(size_t, int, Handle)> allocate = {};
  Function<void(uint64_t, size_t, int, Handle)> deallocate = {};
  Function<void(int)> stamp = {};
  uint64_t* addresses = {};
  volatile int64_t* position = {};
  uint64_t scratch = {};
  uint64_t scratch_bytes = {};
  uint64_t actions = {};
  int64_t allocator_ns = {};
};
static_assert(sizeof(LoopSetting) == 160);
static_assert(offsetof(LoopSetting, cuStreamSynchronize) == 0);
static_assert(offsetof(LoopSetting, cuStreamWaitEvent) == 8);
static_assert(offsetof(LoopSetting, cuEventCreate) == 16);
static_assert(offsetof(LoopSetting, cuEventRecord) == 24);
static_assert(offsetof(LoopSetting, cuEventSynchronize) == 32);
static_assert(offsetof(LoopSetting, cuEventDestroy_v2) == 40);
static_assert(offsetof(LoopSetting, cuCtxSynchronize) == 48);
static_assert(offsetof(LoopSetting, cuMemcpyAsync) == 56);
static_assert(offsetof(LoopSetting, cuMemsetD8Async) == 64);
static_assert(offsetof(LoopSetting, cuLaunchKernel) == 72);
static_assert(offsetof(LoopSetting, touch_kernel) == 80);
static_assert(offsetof(LoopSetting, allocate) == 88);
static_assert(offsetof(LoopSetting, deallocate) == 96);
static_assert(offsetof(LoopSetting, stamp) == 104);
static_assert(offsetof(LoopSetting, addresses) == 112);
static_assert(offsetof(LoopSetting, position) == 120);
static_assert(offsetof(LoopSetting, scratch) == 128);
static_assert(offsetof(LoopSetting, scratch_bytes) == 136);
static_assert(offsetof(LoopSetting, actions) == 144);
static_assert(offsetof(LoopSetting, allocator_ns) == 152);

}  // namespace allotrace::replay
