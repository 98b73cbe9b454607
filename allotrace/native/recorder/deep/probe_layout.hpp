// What the host and the kernels of probes.cu agree on.
#pragma once

#include <cstdint>

namespace allotrace::deep {

// As a float and as two halves it is small and finite, so a library that multiplies padding by zero still gets zero.
constexpr uint32_t kPoison = 0x1A2B0BAD;

constexpr uint32_t kSamples = 256;  // words sampled for each pointer, and threads in a probe
constexpr uint32_t kMaxTargets = 16, kMaxKeys = 32;
constexpr uint32_t kCounters = 4096, kAnyBlockKey = 0;  // the key of work that may write any block
constexpr uint32_t kWindows = 4, kWindowShift = 5, kMaxEdges = 256;

// For the blocks that hash to one key: how many operations are running on them, and how many have ever begun.
struct Counter {
  uint32_t running, begun;
};

struct Change {
  uint64_t first, last;  // words from the pointer
  uint32_t count;        // of samples that changed
  uint8_t is_dense;      // no sample between first and last stayed the same
  uint8_t bytes;         // which of a word's four bytes changed, in any sample
};

// Where poison begins or ends, as word indices in no order. Each window is a shorter first part of the range, so that
// one of them has room when there are very many gaps.
struct Edges {
  uint32_t counts[kWindows];
  uint64_t at[kWindows][kMaxEdges];
};

struct Scratch {
  uint32_t before[kMaxTargets][kSamples];
  uint32_t tickets[kMaxKeys + 1];
  Edges edges;
};

// In host memory. `is_done` is written last.
struct Answer {
  Change changes[kMaxTargets];
  Edges edges;
  uint32_t is_done;
};

struct Watch {
  Counter* counters;
  Scratch* scratch;  // null when only the counters are wanted
  Answer* answer;
  uint32_t target_count, key_count;
  uint16_t keys[kMaxKeys];
  uint8_t key_of[kMaxTargets];
  const uint32_t* starts[kMaxTargets];
  uint64_t words[kMaxTargets];  // from each start to the end of its block
};

// A copy's source, in words. A flat one is a single row.
struct Scan {
  Scratch* scratch;
  Answer* answer;
  const uint32_t* start;
  uint64_t count, width, height, pitch, slice;
};

}  // namespace allotrace::deep
