// Which block last held each byte. A freed block stays until something is laid over it.
#pragma once

#include <iterator>
#include <map>
#include <utility>

#include "tables.hpp"

namespace allotrace {

// The ranges are a list in the order of their addresses. Allocators give the same addresses out again and again, and
// most pointers are to a block's start, so nearly every range is found in a cache of starts, and changed through its
// neighbours. Any other search begins at a landmark: a range that an earlier search put in a tree as it went by.
class AddressMap {
 public:
  BlockId at(uint64_t address) const {
    const Range& range = ranges_[at_or_before(address)];
    return address < range.end ? range.block : kNone;
  }

  template <class Visit>
  void each(uint64_t start, uint64_t end, Visit&& visit) const {
    Place place = at_or_before(start);
    if (ranges_[place].end <= start) place = ranges_[place].next;
    for (; starts_before(place, end); place = ranges_[place].next) visit(ranges_[place].block);
  }

  template <class Visit>
  void each_range(Visit&& visit) const {
    for (Place place = ranges_[kHead].next; place != kHead; place = ranges_[place].next) {
      visit(ranges_[place].start, ranges_[place].end, ranges_[place].block);
    }
  }

  // Gives [start, end) to `block`, or to nobody for kNone, and visits each block that loses bytes.
  template <class Visit>
  void assign(uint64_t start, uint64_t end, BlockId block, Visit&& visit) {
    Place place = at_or_before(start);
    const Range old = ranges_[place];
    if (place != kHead && old.start == start && start < end) {
      visit(old.block);
      if (old.end > end) insert_after(place, end, old.end, old.block);
      if (old.end < end) clear_after(place, end, visit);
      ranges_[place].end = end, ranges_[place].block = block;
      if (block == kNone) erase(place);
      return;
    }
    if (place != kHead && old.start == start) {
      place = old.previous;
    } else if (old.end > start) {
      ranges_[place].end = start;
      insert_after(place, start, old.end, old.block);
    }
    clear_after(place, end, visit);
    if (block != kNone && start < end) insert_after(place, start, end, block);
  }

 private:
  using Place = uint32_t;
  struct Range {
    uint64_t start = 0, end = 0;  // the end is 0 for the head and for a spare one
    BlockId block = kNone;
    Place previous = 0, next = 0;
    mutable bool is_landmark = false;
  };
  static constexpr Place kHead = 0;  // it lies before the first range and after the last
  static constexpr int kCacheBits = 15, kLandmarkSteps = 8;

  bool starts_before(Place place, uint64_t end) const { return place != kHead && ranges_[place].start < end; }

  // An entry may be stale, so it is believed only if its range has that start.
  Place& cached(uint64_t start) const {
    return starts_[(start ^ start >> 21) * 0x9E3779B97F4A7C15 >> (64 - kCacheBits)];
  }

  Place at_or_before(uint64_t address) const {
    const Place known = cached(address);
    if (ranges_[known].start == address && ranges_[known].end) return known;
    const Place next = ranges_[latest_].next;
    if (ranges_[latest_].start <= address && (next == kHead || address < ranges_[next].start)) return latest_;
    return latest_ = search(address);
  }

  [[gnu::noinline]] Place search(uint64_t address) const {
    const auto after = landmarks_.upper_bound(address);
    Place place = after == landmarks_.begin() ? kHead : std::prev(after)->second;
    for (int steps = 1; ranges_[place].next != kHead && ranges_[ranges_[place].next].start <= address; ++steps) {
      place = ranges_[place].next;
      if (steps % kLandmarkSteps) continue;
      landmarks_.emplace_hint(after, ranges_[place].start, place);
      ranges_[place].is_landmark = true;
    }
    if (ranges_[place].start == address) cached(address) = place;
    return place;
  }

  void insert_after(Place previous, uint64_t start, uint64_t end, BlockId block) {
    Place place = spare_;
    if (place == kHead) place = ranges_.size(), ranges_.emplace_back();
    spare_ = ranges_[place].next;
    const Place next = std::exchange(ranges_[previous].next, place);
    ranges_[next].previous = cached(start) = place;
    ranges_[place] = {start, end, block, previous, next};
  }

  void erase(Place place) {
    Range& range = ranges_[place];
    if (range.is_landmark) landmarks_.erase(range.start);
    ranges_[range.previous].next = range.next, ranges_[range.next].previous = range.previous;
    latest_ = range.previous;
    range.end = 0, range.next = std::exchange(spare_, place);
  }

  // Empties the map from the range that follows `place` up to `end`.
  template <class Visit>
  void clear_after(Place place, uint64_t end, Visit& visit) {
    while (starts_before(ranges_[place].next, end)) {
      const Range old = ranges_[ranges_[place].next];
      visit(old.block);
      erase(ranges_[place].next);
      if (old.end > end) insert_after(place, end, old.end, old.block);
    }
  }

  std::vector<Range> ranges_ = std::vector<Range>(1);
  Place spare_ = kHead;           // the first of those that were erased, which are linked by `next`
  mutable Place latest_ = kHead;  // searched for, or before one just erased. The next address is often there too
  mutable std::vector<Place> starts_ = std::vector<Place>(size_t{1} << kCacheBits);
  mutable std::map<uint64_t, Place> landmarks_;
};

}  // namespace allotrace
