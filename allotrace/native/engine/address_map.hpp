// Which block last held each byte. A freed block stays until something is laid over it.
#pragma once

#include <iterator>
#include <map>
#include <utility>

#include "tables.hpp"

namespace allotrace {

class AddressMap {
 public:
  AddressMap() = default;
  AddressMap(const AddressMap&) = delete;

  BlockId at(uint64_t address) const {
    const auto it = at_or_before(address);
    return it != ranges_.end() && address < it->second.end ? it->second.block : kNone;
  }

  template <class Visit>
  void each(uint64_t start, uint64_t end, Visit&& visit) const {
    auto it = ranges_.upper_bound(start);
    if (it != ranges_.begin() && std::prev(it)->second.end > start) --it;
    for (; it != ranges_.end() && it->first < end; ++it) visit(it->second.block);
  }

  template <class Visit>
  void each_range(Visit&& visit) const {
    for (const auto& [start, range] : ranges_) visit(start, range.end, range.block);
  }

  // Gives [start, end) to `block`, or to nobody for kNone, and visits each block that loses bytes.
  template <class Visit>
  void assign(uint64_t start, uint64_t end, BlockId block, Visit&& visit) {
    auto it = at_or_before(start);
    if (it != ranges_.end() && it->first == start && start < end && block != kNone) return reuse(it, end, block, visit);
    if (it == ranges_.end()) {
      it = ranges_.begin();
    } else if (it->first < start) {
      Range& before = it++->second;
      if (before.end > start) {
        it = ranges_.emplace_hint(it, start, before);
        before.end = start;
      }
    }
    it = clear(it, end, visit);
    if (block != kNone) ranges_.emplace_hint(it, start, Range{end, block});
  }

 private:
  struct Range {
    uint64_t end;
    BlockId block;
  };
  using Ranges = std::map<uint64_t, Range>;
  using Iterator = Ranges::iterator;
  static constexpr int kCacheBits = 13;

  // Pools give the same addresses out again and again, and most pointers are to a block's start. So a range that has
  // been found by its start is remembered, and keeps its place in the tree from one tenant to the next.
  Iterator& cached(uint64_t start) const { return starts_[start * 0x9E3779B97F4A7C15 >> (64 - kCacheBits)]; }

  Iterator at_or_before(uint64_t address) const {
    if (ranges_.empty()) return ranges_.end();
    Iterator& known = cached(address);
    if (known != ranges_.end() && known->first == address) return known;
    Iterator it = ranges_.upper_bound(address);
    if (it == ranges_.begin()) return ranges_.end();
    if ((--it)->first == address) known = it;
    return it;
  }

  template <class Visit>
  void reuse(Iterator it, uint64_t end, BlockId block, Visit& visit) {
    const Range old = std::exchange(it->second, Range{end, block});
    visit(old.block);
    if (old.end > end) ranges_.emplace_hint(std::next(it), end, old);
    if (old.end < end) clear(std::next(it), end, visit);
  }

  // Empties the map from `it` up to `end`. Returns what follows.
  template <class Visit>
  Iterator clear(Iterator it, uint64_t end, Visit& visit) {
    while (it != ranges_.end() && it->first < end) {
      const Range old = it->second;
      visit(old.block);
      if (cached(it->first) == it) cached(it->first) = ranges_.end();
      it = ranges_.erase(it);
      if (old.end > end) it = ranges_.emplace_hint(it, end, old);
    }
    return it;
  }

  mutable Ranges ranges_;
  mutable std::vector<Iterator> starts_ = std::vector<Iterator>(size_t{1} << kCacheBits, ranges_.end());
};

}  // namespace allotrace
