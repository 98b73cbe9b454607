#include "live_blocks.hpp"

#include <algorithm>

namespace allotrace::kernels {

size_t LiveBlocks::first_ending_after(uint64_t address) const {
  return (std::upper_bound(bounds_.begin(), bounds_.end(), address) - bounds_.begin()) / 2;
}

void LiveBlocks::erase(uint64_t start, uint64_t end) {
  const size_t first = first_ending_after(start);
  size_t stop = first;
  while (stop < numbers_.size() && bounds_[2 * stop] < end) ++stop;
  bounds_.erase(bounds_.begin() + 2 * first, bounds_.begin() + 2 * stop);
  numbers_.erase(numbers_.begin() + first, numbers_.begin() + stop);
}

void LiveBlocks::on_event(const Event& event) {
  // A slab is no block, and a graph's node frees nothing yet.
  if (!event.address || (!event.pool && (event.within || (event.op == Op::Free && event.flags & flag::GraphPool))))
    return;
  const uint64_t end = end_of(event.address, event.size);
  if (event.op == Op::Free) erase(event.address, event.flags & flag::Virtual ? end : event.address + 1);
  if (event.op != Op::Alloc || !event.size) return;
  erase(event.address, end);
  const size_t at = first_ending_after(event.address);
  bounds_.insert(bounds_.begin() + 2 * at, {event.address, end});
  numbers_.insert(numbers_.begin() + at, ++count_);
}

std::vector<Block> LiveBlocks::given(const arena::Vector<PointerWord>& words) const {
  std::vector<Block> blocks;
  for (const PointerWord& word : words) {
    size_t at = first_ending_after(word.address);
    if (at == numbers_.size() || bounds_[2 * at] > word.address) {
      if (!at || bounds_[2 * --at + 1] != word.address) continue;
    }
    blocks.push_back({bounds_[2 * at], bounds_[2 * at + 1], numbers_[at]});
  }
  std::sort(blocks.begin(), blocks.end());
  blocks.erase(std::unique(blocks.begin(), blocks.end()), blocks.end());
  return blocks;
}

}  // namespace allotrace::kernels
