// Which block last held each byte. A freed block stays until something is laid over it.
#pragma once

#include <iterator>
#include <map>

#include "columns.hpp"

namespace allotrace {

class AddressMap {
 public:
  BlockId at(uint64_t address) const {
    auto after = ranges_.upper_bound(address);
    if (after == ranges_.begin()) return kNone;
    const Range& range = std::prev(after)->second;
    return address < range.end ? range.block : kNone;
  }

  template <class Visit>
  void each(uint64_t start, uint64_t end, Visit&& visit) const {
    auto it = ranges_.upper_bound(start);
    if (it != ranges_.begin() && std::prev(it)->second.end > start) --it;
    for (; it != ranges_.end() && it->first < end; ++it) visit(it->second.block);
  }

  // Gives [start, end) to `block`, or to nobody for kNone, and visits each block that loses bytes.
  template <class Visit>
  void assign(uint64_t start, uint64_t end, BlockId block, Visit&& visit) {
    auto it = ranges_.lower_bound(start);
    if (it != ranges_.end() && it->first == start && it->second.end == end && block != kNone) {
      visit(it->second.block);
      it->second.block = block;
      return;
    }
    if (it != ranges_.begin() && std::prev(it)->second.end > start) {
      Range& straddling = std::prev(it)->second;
      it = ranges_.emplace_hint(it, start, straddling);
      straddling.end = start;
    }
    while (it != ranges_.end() && it->first < end) {
      Range old = it->second;
      visit(old.block);
      it = ranges_.erase(it);
      if (old.end > end) it = ranges_.emplace_hint(it, end, old);
    }
    if (block != kNone) ranges_.emplace_hint(it, start, Range{end, block});
  }

 private:
  struct Range {
    uint64_t end;
    BlockId block;
  };
  std::map<uint64_t, Range> ranges_;
};

}  // namespace allotrace
