// What kind of memory lies at an address, now.
#pragma once

#include <array>
#include <map>

#include "driver.hpp"
#include "recorder/os/modules.hpp"

namespace allotrace {

struct Region {
  uint64_t end = 0;
  Memory memory = Memory::Unknown;
  bool unseen = false;          // we never saw it allocated
  bool sync_memops = false;     // its synchronous copies always block
  bool write_combined = false;  // the host reads it very slowly
};

// CUDA's own allocations. Get it with state<MemoryMap>(lock).
class MemoryMap {
 public:
  void add(uint64_t start, const Region& region);
  // Size 0 removes the region that begins at `start`.
  void remove(uint64_t start, uint64_t size = 0);
  // Most words that are no pointers lie outside.
  Span bounds() const { return bounds_; }
  // A region, or the gap between two, with what most callers want of it. Each node of the tree is a cache miss.
  struct Found {
    uint64_t start, size;
    Region* region;
    uint32_t version;
    Memory memory;
    bool unseen;
  };
  // Null if no region holds the address.
  const Found* look_up(uint64_t address) {
    if (!bounds_.holds(address)) return nullptr;
    Found& found = found_[(address >> 21) % found_.size()];
    if (found.version != version_ || address - found.start >= found.size) found = search(address);
    return found.region ? &found : nullptr;
  }
  Region* find(uint64_t address) {
    const Found* const found = look_up(address);
    return found ? found->region : nullptr;
  }
  // Whether the address is or ever was CUDA's, or just past the end of what was.
  bool has_seen(uint64_t address) const {
    return address >= bounds_.start && address <= bounds_.end && was_in(address);
  }

 private:
  ALLOTRACE_APART Found search(uint64_t address);
  ALLOTRACE_APART bool was_in(uint64_t address) const;

  Span bounds_;
  uint32_t version_ = 1;
  std::map<uint64_t, Region> live_;
  std::map<uint64_t, uint64_t> seen_;  // start to end, merged
  alignas(sizeof(Found)) std::array<Found, 2048> found_{};
};

// What the driver knows of an address that the map does not hold. The memory is Unknown if it knows nothing.
ALLOTRACE_COLD Region ask_driver(uint64_t address, uint64_t* start = nullptr);

// The memory behind one side of a copy, memset or prefetch.
Region region_at(uint64_t address);

// Stray words often point there, and all of it is mapped.
bool is_in_heap(uint64_t address);
Memory probe_host(uint64_t address);

}  // namespace allotrace
