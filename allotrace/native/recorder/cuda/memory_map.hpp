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
  Span bounds() const { return {std::min(lowest_, highest_), highest_}; }
  Region* find(uint64_t address) {
    if (address < lowest_ || address >= highest_) return nullptr;
    Found& found = found_[(address >> 21) % found_.size()];
    if (found.version != version_ || address - found.start >= found.size) found = search(address);
    return found.region;
  }
  // Whether the address is or ever was CUDA's, or just past the end of what was.
  bool has_seen(uint64_t address) const;

 private:
  // A region, or the gap between two. A search of the tree misses the processor's cache at each level.
  struct Found {
    uint64_t version, start, size;
    Region* region;
  };
  __attribute__((noinline)) Found search(uint64_t address);

  std::map<uint64_t, Region> live_;
  std::map<uint64_t, uint64_t> seen_;  // start to end, merged
  uint64_t lowest_ = UINT64_MAX, highest_ = 0, version_ = 1;
  std::array<Found, 509> found_{};
};

// What the driver knows of an address that the map does not hold. The memory is Unknown if it knows nothing.
Region ask_driver(uint64_t address, uint64_t* start = nullptr);

// The memory behind one side of a copy, memset or prefetch.
Region region_at(uint64_t address);

Memory probe_host(uint64_t address);

}  // namespace allotrace
