// The memory that the recorder, the patches and the helper kernels share for one watched launch of a kernel or graph.
//
// Each block that a kernel is given has a bitmap of the bytes that it read and wrote. Any other access is a stray, and
// is summed up by the block or the gap between blocks that it falls in. Nothing is judged here.
#pragma once

#include <cstdint>

namespace allotrace::kernels {

constexpr uint32_t kThreads = 256;  // of a helper's block
constexpr uint32_t kEdges = 8;
constexpr uint32_t kEarlyStrays = 32;
constexpr uint32_t kHints = 4096;

enum Kind : uint32_t { Read, Write, Atomic };

// One access. It is stored in one instruction, so threads may race to be the witness.
struct alignas(16) Witness {
  uint64_t offset : 44, thread : 10, size : 9, is_set : 1;
  uint32_t pc, cta;
};

// The places at which a bitmap changes. The sums tell whether the later ones keep to the pattern of the first.
struct Edges {
  uint32_t first[kEdges];  // the lowest, with their bits inverted so that zero is none
  uint32_t count, last;
  uint64_t sum, squares;
};

// 32 bits of each of a block's two bitmaps.
struct alignas(8) Cell {
  uint32_t read, written;  // `read` leaves out the bytes that the launch had already written
};

// All that most accesses need to know of a block, to be had in one load.
struct alignas(16) Head {
  uint64_t start;
  uint32_t size;  // no more than kLargestHead
  uint32_t bits;
};
constexpr uint32_t kLargestHead = 0xffff0000;

namespace head {
constexpr uint32_t Shift = 31;  // the mask of s, where a bit of the bitmaps stands for 2^s bytes
// One for each Kind. The first such access has more to record, and then opens the short way to the others.
constexpr uint32_t Open = 1 << 5;
constexpr uint32_t Rough = 1 << 8;             // that an access covers only some of a bit's bytes has been recorded
constexpr uint32_t HasNext = 1 << 9;           // another part follows
constexpr uint32_t MayHoldPointers = 1 << 10;  // loads of 8 bytes and more are looked at
constexpr uint32_t HasProbe = 1 << 11;         // the probe is not the last bit
constexpr int CellsShift = 12;  // above: how far the cells lie from the table of Watch, in units of 16 bytes
}  // namespace head

// A block that a kernel is given.
struct alignas(16) Part {
  Head head;
  uint64_t end;
  Cell* cells;
  uint32_t probe;  // the bit that is likeliest to be unwritten, so that its reader is worth naming
  uint32_t hint;
  uint32_t by_instruction;  // also sum up each instruction's accesses, as if they were strays
};

struct alignas(16) Seen {
  Witness witnesses[3];  // by Kind
  Witness probed;        // a read of the probe
  Edges edges[2];        // of the reads, and of the writes
  uint32_t is_rough;     // an access covered only some of a bit's bytes
};

struct alignas(16) Stray {
  uint64_t key;
  uint64_t low, high;  // `low` is inverted
  uint64_t address;    // the witness's
  Witness witness;
  uint32_t region;  // the number of bounds at or below it, which is odd inside a block; or a part's index
  uint16_t node;
  uint8_t kind, is_part;
  uint32_t is_set, is_pointed_at;
};

// In the host's memory, so that it outlasts a fault.
struct alignas(16) Answer {
  uint32_t is_done, stray_count, has_overflowed;
  uint64_t began, ended;      // ns
  Stray early[kEarlyStrays];  // strays outside every block, written before the access is made
};

struct alignas(16) Counters {
  uint32_t finished_ctas, early_strays, listed_strays, has_overflowed;
};

struct alignas(16) Run {
  // The plan, which the host fills: this struct, the bounds, a table of Watch and the parts.
  const void* plan_on_host;
  void* plan;
  Part* parts;
  const Part* parts_on_host;
  const uint64_t* bounds;  // each live block's start and end
  uint32_t part_count, bound_count, stray_slots, cell_count;

  // These start out as zeros, and lie one after another.
  uint64_t zeroed_bytes;
  Counters* counters;
  Seen* seen;
  Stray* strays;
  uint8_t* pointed_at;  // by region: a kernel loaded a pointer into it
  Cell* cells;

  uint64_t* hints;  // by a block's number, a byte that its last watched writer left out

  Answer* answer;
  Seen* seen_on_host;
  Stray* strays_on_host;
};

// What the patches of one kernel are given. All kernels of a graph get one pointer, so theirs is to a table, in which
// each finds its own by its grid's id. The mask for that is in the pointer's upper bits. With none, and with
// kPartsFollow, the Watch is followed by its parts, which are few enough to be tried in turn.
constexpr int kMaskShift = 48;
constexpr uint64_t kPartsFollow = 1;
constexpr uint32_t kFewParts = 6;
struct alignas(16) Watch {
  Part* parts;  // by address
  uint32_t count;
  uint16_t node, looks_for_pointers;
  Seen* seen;
  const Run* run;
  uint64_t grid_id;
};

}  // namespace allotrace::kernels
