// Written by tools/generate_native.py. The Python declarations explain each name.
#pragma once

#include <cstddef>
#include <cstdint>

namespace allotrace {

using Row = int32_t;
using BlockId = int32_t;
using StreamId = int32_t;
using TextId = int32_t;

constexpr int32_t kNone = -1;

constexpr int16_t kPending = -1;

enum class Op : uint8_t {
  Call = 0,
  Alloc = 1,
  Free = 2,
  Reclaim = 3,
  Virtual = 4,
  Share = 5,
  Prefetch = 6,
  Advise = 7,
  Copy = 8,
  Memset = 9,
  Launch = 10,
  HostFunction = 11,
  StreamCreate = 12,
  StreamDestroy = 13,
  StreamSync = 14,
  StreamQuery = 15,
  StreamWait = 16,
  EventCreate = 17,
  EventDestroy = 18,
  EventRecord = 19,
  EventSync = 20,
  EventQuery = 21,
  DeviceSync = 22,
  DeviceReset = 23,
  WriteValue = 24,
  WaitValue = 25,
  CaptureBegin = 26,
  CaptureEnd = 27,
  GraphInstantiate = 28,
  GraphLaunch = 29,
  GraphDestroy = 30,
  LastError = 31,
  MarkBegin = 32,
  MarkEnd = 33,
  Wrote = 34,
  Unwritten = 35,
  Reached = 36,
  HostRead = 37,
  HostWrite = 38,
  HostFree = 39,
  PageFault = 40,
  Migration = 41,
};

enum class Memory : uint8_t {
  Unknown = 0,
  Device = 1,
  Managed = 2,
  Pinned = 3,
  Registered = 4,
  Pageable = 5,
  Unmapped = 6,
  Array = 7,
};

namespace flag {
constexpr uint32_t Async = 1;
constexpr uint32_t Runtime = 2;
constexpr uint32_t Batch = 4;
constexpr uint32_t Implicit = 8;
constexpr uint32_t NonBlocking = 16;
constexpr uint32_t Legacy = 32;
constexpr uint32_t PerThread = 64;
constexpr uint32_t Virtual = 128;
constexpr uint32_t External = 256;
constexpr uint32_t GraphPool = 512;
constexpr uint32_t Deferred = 1024;
constexpr uint32_t Peer = 2048;
constexpr uint32_t Truncated = 4096;
constexpr uint32_t Blocking = 8192;
constexpr uint32_t Discard = 16384;
constexpr uint32_t EagerSource = 32768;
constexpr uint32_t Vendor = 65536;
}  // namespace flag

namespace pointer_flag {
constexpr uint8_t NoisySlot = 1;
constexpr uint8_t Unseen = 2;
constexpr uint8_t NotAnEnd = 4;
constexpr uint8_t Listed = 8;
constexpr uint8_t Resumed = 16;
}  // namespace pointer_flag

constexpr int kListShift = 5;

namespace footprint {
constexpr uint16_t Read = 1;
constexpr uint16_t Write = 2;
constexpr uint16_t Atomic = 4;
constexpr uint16_t Exact = 8;
constexpr uint16_t Rough = 16;
constexpr uint16_t Stray = 32;
constexpr uint16_t PointedAt = 64;
constexpr uint16_t OneInstruction = 128;
}  // namespace footprint

namespace watch {
constexpr uint8_t Own = 1;
constexpr uint8_t Unfinished = 2;
constexpr uint8_t Overflowed = 4;
constexpr uint8_t ReadForeign = 8;
}  // namespace watch

namespace result {
constexpr int16_t Success = 0;
constexpr int16_t InvalidValue = 1;
constexpr int16_t OutOfMemory = 2;
constexpr int16_t InvalidDevice = 101;
constexpr int16_t InvalidHandle = 400;
constexpr int16_t NotReady = 600;
constexpr int16_t IllegalAddress = 700;
constexpr int16_t CaptureUnsupported = 900;
constexpr int16_t CaptureInvalidated = 901;
constexpr int16_t CaptureMerge = 902;
constexpr int16_t CaptureUnmatched = 903;
constexpr int16_t CaptureUnjoined = 904;
constexpr int16_t CaptureIsolation = 905;
constexpr int16_t CaptureImplicit = 906;
constexpr int16_t CapturedEvent = 907;
constexpr int16_t CaptureWrongThread = 908;
constexpr int16_t Unknown = 999;
}  // namespace result

constexpr int16_t kStickyResults[] = {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911};

}  // namespace allotrace
