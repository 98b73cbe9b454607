// Free ranges, found by address or by size.
#pragma once

#include <cstdint>
#include <optional>

#include "engine/hashed.hpp"
#include "sorted.hpp"

namespace allotrace::models {

struct Range {
  uint64_t address, size;

  uint64_t end() const { return address + size; }
  uint64_t key() const { return address; }
};

// The size of each piece that a pool took from upstream, by its start.
using Slabs = Hashed<uint64_t>;

inline bool is_slab(const Slabs& slabs, Range range) {
  const uint64_t* size = slabs.find(range.address);
  return size && *size == range.size;
}

class FreeList {
 public:
  const Sorted<Range>& by_address() const { return ranges_; }

  // Joins the range to its free neighbours, but never across the start of a slab. Returns what it became.
  Range insert(Range range, const Slabs* slabs = nullptr) {
    const auto is_joint = [&](uint64_t end, uint64_t start) { return end == start && !(slabs && slabs->count(start)); };
    const Place next = ranges_.lower_bound(range.address);
    const bool joins_next = next != ranges_.end() && is_joint(range.end(), next->address);
    if (joins_next) range.size += next->size;
    if (next != ranges_.begin() && is_joint(next.previous()->end(), range.address)) {
      const Place previous = next.previous();
      change(previous, range = {previous->address, previous->size + range.size});
      if (joins_next) remove(next);
    } else if (joins_next) {
      change(next, range);
    } else {
      add(next, range);
    }
    return range;
  }

  void erase(Range range) { remove(ranges_.lower_bound(range.address)); }

  // Takes `size` bytes from the front of a listed range.
  uint64_t cut(Range range, uint64_t size) { return cut(ranges_.lower_bound(range.address), size); }

  // Takes these very bytes, if they are all free.
  bool carve(Range wanted) {
    const std::optional<Range> around = last_before(wanted.address + 1);
    if (!around || wanted.end() > around->end()) return false;
    erase(*around);
    for (Range rest : {Range{around->address, wanted.address - around->address},
                       Range{wanted.end(), around->end() - wanted.end()}}) {
      if (rest.size) add(ranges_.lower_bound(rest.address), rest);
    }
    return true;
  }

  // The smallest range that is large enough, and the lowest of those.
  std::optional<Range> best_fit(uint64_t size) const {
    if (by_size_) return least_from({size, 0});
    const auto best = scan(size);
    return best ? std::optional(**best) : std::nullopt;
  }

  // Cuts from the best fit. Returns 0 if there is none.
  uint64_t cut_best(uint64_t size) {
    if (by_size_) {
      const auto range = best_fit(size);
      return range ? cut(*range, size) : 0;
    }
    const auto best = scan(size);
    return best ? cut(*best, size) : 0;
  }

  // The range that best fit would take if this one were gone.
  std::optional<Range> next_best(Range range) const {
    if (by_size_) return least_from({range.size, range.address + 1});
    for (Place place = ranges_.lower_bound(range.address + 1); place != ranges_.end(); ++place) {
      if (place->size == range.size) return *place;
    }
    return best_fit(range.size + 1);
  }

  std::optional<Range> first_fit(uint64_t size) const {
    if (by_size_ && !best_fit(size)) return std::nullopt;
    for (Range range : ranges_) {
      if (range.size >= size) return range;
    }
    return std::nullopt;
  }

  // The highest of the largest ranges.
  std::optional<Range> largest() const {
    if (by_size_) return by_size_->end().previous()->range();
    std::optional<Range> found;
    for (Range range : ranges_) {
      if (!found || range.size >= found->size) found = range;
    }
    return found;
  }

  // The last range that starts below this address.
  std::optional<Range> last_before(uint64_t address) const {
    const Place after = ranges_.lower_bound(address);
    return after == ranges_.begin() ? std::nullopt : std::optional(*after.previous());
  }

  // The slabs that are wholly free, by address.
  std::vector<Range> whole(const Slabs& slabs) const {
    std::vector<Range> found;
    for (Range range : ranges_) {
      if (is_slab(slabs, range)) found.push_back(range);
    }
    return found;
  }

  uint64_t size_at(uint64_t address) const {
    const Place found = ranges_.find(address);
    return found == ranges_.end() ? 0 : found->size;
  }

 private:
  using Place = Sorted<Range>::Place;
  using Wide = unsigned __int128;

  // Reading through a short list costs less than keeping a second order of it.
  static constexpr size_t kShort = 64, kLong = 128;

  struct Sized {
    uint64_t size, address;

    Wide key() const { return Wide(size) << 64 | address; }
    Range range() const { return {address, size}; }
  };
  static Sized sized(Range range) { return {range.size, range.address}; }

  std::optional<Range> least_from(Sized least) const {
    const auto found = by_size_->lower_bound(least.key());
    return found == by_size_->end() ? std::nullopt : std::optional(found->range());
  }

  // The best fit in a short list. A range's excess and its rank make one number, whose least is found without branches.
  std::optional<Place> scan(uint64_t size) const {
    uint64_t least = UINT64_MAX, rank = 0;
    ranges_.each([&](const Range& range) { least = std::min(least, (range.size - size) * kLong + rank++); });
    // For a range that is too small, the excess wraps round.
    return int64_t(least) < 0 ? std::nullopt : std::optional(ranges_.at(least % kLong));
  }

  uint64_t cut(Place place, uint64_t size) {
    const Range range = *place;
    size == range.size ? remove(place) : change(place, {range.address + size, range.size - size});
    return range.address;
  }

  void add(Place before, Range range) {
    ranges_.insert(before, range);
    if (by_size_) return by_size_->insert(sized(range));
    if (ranges_.size() < kLong) return;
    by_size_.emplace();
    for (Range each : ranges_) by_size_->insert(sized(each));
  }

  void change(Place place, Range range) {
    if (by_size_) {
      by_size_->erase(sized(*place).key());
      by_size_->insert(sized(range));
    }
    *place = range;
  }

  void remove(Place place) {
    if (by_size_) ranges_.size() > kShort ? void(by_size_->erase(sized(*place).key())) : by_size_.reset();
    ranges_.erase(place);
  }

  Sorted<Range> ranges_;
  std::optional<Sorted<Sized>> by_size_;
};

}  // namespace allotrace::models
