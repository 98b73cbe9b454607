// The numbers of trace/schema.py. A test holds the two together.
#pragma once

#include <cstdint>

namespace allotrace {

constexpr int32_t kNone = -1;
constexpr int16_t kPending = -1;

enum class Op : uint8_t {
  Call,
  Alloc,
  Free,
  Reclaim,
  Virtual,
  Share,
  Prefetch,
  Advise,
  Copy,
  Memset,
  Launch,
  HostFunction,
  StreamCreate,
  StreamDestroy,
  StreamSync,
  StreamQuery,
  StreamWait,
  EventCreate,
  EventDestroy,
  EventRecord,
  EventSync,
  EventQuery,
  DeviceSync,
  DeviceReset,
  WriteValue,
  WaitValue,
  CaptureBegin,
  CaptureEnd,
  GraphInstantiate,
  GraphLaunch,
  GraphDestroy,
  LastError,
  MarkBegin,
  MarkEnd,
  Wrote,
  Unwritten,
  Reached,
  HostRead,
  HostWrite,
  HostFree,
  PageFault,
  Migration,
};

enum class Memory : uint8_t { Unknown, Device, Managed, Pinned, Registered, Pageable, Unmapped, Array };

namespace flag {
constexpr uint32_t Async = 1 << 0;
constexpr uint32_t Runtime = 1 << 1;
constexpr uint32_t Batch = 1 << 2;
constexpr uint32_t Implicit = 1 << 3;
constexpr uint32_t NonBlocking = 1 << 4;
constexpr uint32_t Legacy = 1 << 5;
constexpr uint32_t PerThread = 1 << 6;
constexpr uint32_t Virtual = 1 << 7;
constexpr uint32_t External = 1 << 8;
constexpr uint32_t GraphPool = 1 << 9;
constexpr uint32_t Deferred = 1 << 10;
constexpr uint32_t Peer = 1 << 11;
constexpr uint32_t Truncated = 1 << 12;
constexpr uint32_t Blocking = 1 << 13;
constexpr uint32_t Discard = 1 << 14;
constexpr uint32_t EagerSource = 1 << 15;
constexpr uint32_t Vendor = 1 << 16;
}  // namespace flag

namespace pointer_flag {
constexpr uint8_t NoisySlot = 1 << 0;
constexpr uint8_t Unseen = 1 << 1;
}  // namespace pointer_flag

inline bool is_page_locked(Memory memory) { return memory == Memory::Pinned || memory == Memory::Registered; }
inline bool is_host(Memory memory) { return is_page_locked(memory) || memory == Memory::Pageable; }

// The end of a range, held at the top of the address space when a wild size would wrap round.
inline uint64_t end_of(uint64_t start, uint64_t size) { return start + size < start ? UINT64_MAX : start + size; }

}  // namespace allotrace
