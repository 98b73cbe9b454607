// Free ranges, found by address or by size.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

namespace allotrace::models {

struct Range {
  uint64_t address, size;

  uint64_t end() const { return address + size; }
};

// The start and size of each piece that a pool took from upstream.
using Slabs = std::map<uint64_t, uint64_t>;

class FreeList {
 public:
  using BySize = std::set<std::pair<uint64_t, uint64_t>>;

  const std::map<uint64_t, uint64_t>& by_address() const { return by_address_; }
  const BySize& by_size() const { return by_size_; }

  // Joins the range to its free neighbours, but never across the start of a slab. Returns what it became.
  Range insert(Range range, const Slabs& slabs = {}) {
    auto next = by_address_.lower_bound(range.address);
    if (next != by_address_.end() && next->first == range.end() && !slabs.count(next->first)) {
      range.size += next->second;
      by_size_.erase({next->second, next->first});
      next = by_address_.erase(next);
    }
    if (next != by_address_.begin()) {
      auto previous = std::prev(next);
      if (previous->first + previous->second == range.address && !slabs.count(range.address)) {
        resize(*previous, {previous->first, previous->second + range.size});
        return {previous->first, previous->second += range.size};
      }
    }
    by_address_.emplace_hint(next, range.address, range.size);
    by_size_.emplace(range.size, range.address);
    return range;
  }

  void erase(Range range) {
    by_address_.erase(range.address);
    by_size_.erase({range.size, range.address});
  }

  // Takes `size` bytes from the front of a listed range.
  uint64_t cut(Range range, uint64_t size) {
    if (size == range.size) {
      erase(range);
    } else {
      auto node = by_address_.extract(range.address);
      resize({range.address, range.size}, {node.key() += size, node.mapped() -= size});
      by_address_.insert(std::move(node));
    }
    return range.address;
  }

  // Takes these very bytes, if they are all free.
  bool carve(Range wanted) {
    auto after = by_address_.upper_bound(wanted.address);
    if (after == by_address_.begin()) return false;
    const Range around{std::prev(after)->first, std::prev(after)->second};
    if (wanted.end() > around.end()) return false;
    erase(around);
    for (Range rest :
         {Range{around.address, wanted.address - around.address}, Range{wanted.end(), around.end() - wanted.end()}}) {
      if (!rest.size) continue;
      by_address_.emplace(rest.address, rest.size);
      by_size_.emplace(rest.size, rest.address);
    }
    return true;
  }

  // The smallest range that is large enough, and the lowest of those.
  std::optional<Range> best_fit(uint64_t size) const {
    auto found = by_size_.lower_bound({size, 0});
    if (found == by_size_.end()) return std::nullopt;
    return Range{found->second, found->first};
  }

  std::optional<Range> first_fit(uint64_t size) const {
    if (largest() < size) return std::nullopt;
    auto found = by_address_.begin();
    while (found->second < size) ++found;
    return Range{found->first, found->second};
  }

  uint64_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

  uint64_t size_at(uint64_t address) const {
    auto found = by_address_.find(address);
    return found == by_address_.end() ? 0 : found->second;
  }

 private:
  using Entry = std::pair<uint64_t, uint64_t>;

  void resize(Entry before, Entry after) {
    auto node = by_size_.extract({before.second, before.first});
    node.value() = {after.second, after.first};
    by_size_.insert(std::move(node));
  }

  std::map<uint64_t, uint64_t> by_address_;
  BySize by_size_;
};

}  // namespace allotrace::models
