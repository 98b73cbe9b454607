#include "memory_map.hpp"

#include <unistd.h>

#include <algorithm>

#include "recorder/os/modules.hpp"

namespace allotrace {

void MemoryMap::add(uint64_t start, const Region& region) {
  if (!start || region.end <= start) return;
  remove(start, region.end - start);
  live_[start] = region;
  bounds_ = {bounds_.end ? std::min(bounds_.start, start) : start, std::max(bounds_.end, region.end)};
  uint64_t end = region.end;
  auto it = seen_.upper_bound(start);
  if (it != seen_.begin() && std::prev(it)->second >= start) start = (--it)->first;
  for (; it != seen_.end() && it->first <= end; it = seen_.erase(it)) end = std::max(end, it->second);
  seen_[start] = end;
}

void MemoryMap::remove(uint64_t start, uint64_t size) {
  if (!++version_) found_ = {};
  auto first = live_.lower_bound(start);
  if (size && first != live_.begin() && std::prev(first)->second.end > start) --first;
  live_.erase(first, live_.lower_bound(end_of(start, std::max<uint64_t>(size, 1))));
}

MemoryMap::Found MemoryMap::search(uint64_t address) {
  const auto after = live_.upper_bound(address);
  uint64_t gap = 0;
  if (after != live_.begin()) {
    auto& [start, region] = *std::prev(after);
    if (address < region.end) return {start, region.end - start, &region, version_, region.memory, region.unseen};
    gap = region.end;
  }
  return {gap, (after == live_.end() ? UINT64_MAX : after->first) - gap, nullptr, version_, Memory::Unknown, false};
}

bool MemoryMap::was_in(uint64_t address) const {
  const auto after = seen_.upper_bound(address);
  return after != seen_.begin() && address <= std::prev(after)->second;
}

Region ask_driver(uint64_t address, uint64_t* start) {
  unsigned type = 0, managed = 0;
  CUdeviceptr first = 0;
  size_t size = 0;
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                  CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* answers[] = {&type, &managed, &first, &size};
  if (driver().cuPointerGetAttributes(4, wanted, answers, address) != CUDA_SUCCESS || !type) return {};
  if (start) *start = first;
  const Memory memory = managed ? Memory::Managed : type == CU_MEMORYTYPE_HOST ? Memory::Pinned : Memory::Device;
  return {end_of(first, size), memory, true};
}

static const uintptr_t heap_at_start = reinterpret_cast<uintptr_t>(sbrk(0));

bool is_in_heap(uint64_t address) { return address >= heap_at_start && address < reinterpret_cast<uintptr_t>(sbrk(0)); }

Memory probe_host(uint64_t address) {
  char byte;
  return is_in_heap(address) || peek(address, &byte, 1) ? Memory::Pageable : Memory::Unmapped;
}

Region region_at(uint64_t address) {
  bool was_cuda_memory;
  {
    const Lock lock(Recorder::get().mutex());
    MemoryMap& map = state<MemoryMap>(lock);
    if (const Region* region = map.find(address)) return *region;
    was_cuda_memory = map.has_seen(address);
  }
  if (!address) return {0, Memory::Unmapped};
  if (const Region region = ask_driver(address); region.memory != Memory::Unknown) return region;
  return {0, was_cuda_memory ? probe_host(address) : Memory::Pageable};
}

}  // namespace allotrace
