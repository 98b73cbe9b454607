// CuPy's memory pool and PyTorch's caching allocator. In both, a block goes back to the stream that allocated it.
#include <algorithm>
#include <unordered_map>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

constexpr uint64_t kUnit = 512;
// PyTorch keeps small and large requests apart, each in segments of their own size.
constexpr uint64_t kSmall = kMiB, kSmallSegment = 2 * kMiB, kLargeSegment = 20 * kMiB, kOwnSegment = 10 * kMiB;

uint64_t segment_size(uint64_t size) {
  if (size <= kSmall) return kSmallSegment;
  return size < kOwnSegment ? kLargeSegment : round_up(size, 2 * kMiB);
}

using Shelf = std::pair<int32_t, bool>;  // CuPy's handle or PyTorch's stream, and whether it is for small requests

struct Loan {
  FreeList* list;
  uint64_t size;  // more than was asked for, when the rest was not worth splitting off
};

// Keeps slabs until the card or its own limit stops it, and then gives back the wholly free ones.
class Cache : public Layer {
 public:
  Cache(Card& card, Resource& upstream, uint64_t limit) : Layer(card, upstream), limit_(limit) {}

  void deallocate(uint64_t address, uint64_t, Stream) override {
    const Loan loan = loans_.at(address);
    loans_.erase(address);
    loan.list->insert({address, loan.size}, slabs_);
  }

  void trim() override {
    for (auto& [shelf, list] : lists_) {
      std::vector<Range> idle;
      for (auto [address, size] : list.by_address()) {
        if (is_slab({address, size})) idle.push_back({address, size});
      }
      for (Range slab : idle) give_back(list, slab);
    }
  }

 protected:
  uint64_t lend(FreeList& list, Range range, uint64_t size) {
    loans_[range.address] = {&list, size};
    return list.cut(range, size);
  }

  Range new_slab(FreeList& list, uint64_t size) {
    if (size > limit_ - total_) throw Exhausted{Reason::PoolLimit};
    const uint64_t address = upstream_.allocate(size, card_.default_stream);
    slabs_[address] = size;
    total_ += size;
    return list.insert({address, size}, slabs_);
  }

  std::optional<Range> try_new_slab(FreeList& list, uint64_t size) {
    try {
      return new_slab(list, size);
    } catch (const Exhausted&) {
      return std::nullopt;
    }
  }

  bool is_slab(Range range) const {
    auto slab = slabs_.find(range.address);
    return slab != slabs_.end() && slab->second == range.size;
  }

  void give_back(FreeList& list, Range slab) {
    upstream_.deallocate(slab.address, slab.size, card_.default_stream);
    list.erase(slab);
    slabs_.erase(slab.address);
    total_ -= slab.size;
  }

  std::map<Shelf, FreeList> lists_;
  const uint64_t limit_;

 private:
  std::unordered_map<uint64_t, Loan> loans_;
  Slabs slabs_;
  uint64_t total_ = 0;
};

// Among free ranges of one size CuPy takes the one whose Python object lies lowest, which no model can know.
class CuPy final : public Cache {
 public:
  using Cache::Cache;

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = round_up(size, kUnit);
    FreeList& list = lists_[{stream.handle, false}];
    auto range = list.best_fit(size);
    if (range && card_.block_hint && list.size_at(card_.block_hint) == range->size) range->address = card_.block_hint;
    if (!range && size > limit_) throw Exhausted{Reason::PoolLimit};
    if (!range) range = try_new_slab(list, size);
    if (!range) {
      trim();
      range = new_slab(list, size);
    }
    return lend(list, *range, size);
  }
};

class Torch final : public Cache {
 public:
  Torch(Card& card, Resource& upstream, uint64_t limit, uint64_t max_split)
      : Cache(card, upstream, limit), max_split_(max_split) {}

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = round_up(size, kUnit);
    const bool is_small = size <= kSmall;
    FreeList& list = lists_[{stream.id, is_small}];
    auto range = list.best_fit(size);
    if (range && range->size >= (size < max_split_ ? max_split_ : size + kLargeSegment)) range.reset();
    if (!range) range = new_segment(list, size);
    const bool splits = is_small || (size < max_split_ && range->size - size > kSmall);
    return lend(list, *range, splits ? size : range->size);
  }

 private:
  Range new_segment(FreeList& list, uint64_t size) {
    const uint64_t bytes = segment_size(size);
    auto range = try_new_slab(list, bytes);
    if (!range && give_back_oversized(list, size)) range = try_new_slab(list, bytes);
    if (range) return *range;
    trim();
    return new_slab(list, bytes);
  }

  // Segments too large to split go first: one that covers the request, or else several, from the largest down.
  bool give_back_oversized(FreeList& list, uint64_t size) {
    if (max_split_ == kUnset) return false;
    const uint64_t wanted = std::max(size, max_split_);
    for (uint64_t released = 0; released < wanted;) {
      auto range = list.best_fit(wanted);
      if (!range && list.largest() >= max_split_) range = Range{list.by_size().rbegin()->second, list.largest()};
      if (!range || !is_slab(*range)) return false;
      give_back(list, *range);
      released += range->size;
    }
    return true;
  }

  uint64_t max_split_;
};

// PyTorch with expandable segments: each shelf is one long range of addresses, mapped a page at a time.
class ExpandableTorch final : public Resource {
 public:
  ExpandableTorch(Card& card, uint64_t limit) : card_(card), limit_(limit) {}

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = round_up(size, kUnit);
    Segment& segment = segment_for({stream.id, size <= kSmall});
    auto range = cached(segment, size);
    if (!range) {
      try {
        range = expand(segment, size);
      } catch (const Exhausted&) {
        trim();
        range = expand(segment, size);
      }
    }
    loans_[range->address] = {&segment.free, size};
    return segment.free.cut(*range, size);
  }

  void deallocate(uint64_t address, uint64_t, Stream) override {
    const Loan loan = loans_.at(address);
    loans_.erase(address);
    loan.list->insert({address, loan.size});
  }

  void trim() override {
    for (auto& [shelf, segment] : segments_) {
      const auto ranges = segment.free.by_address();
      for (auto [address, size] : ranges) unmap_inside(segment, {address, size});
    }
  }

  Memory memory() const override { return Memory::Device; }

 private:
  // A multiple of both page sizes, and more than any card holds.
  static constexpr uint64_t kSpan = kLargeSegment << 16, kFirstAddress = kSpan;

  struct Segment {
    int32_t stream;
    uint64_t page;
    FreeList free = {}, unmapped = {};
  };

  Segment& segment_for(Shelf shelf) {
    auto [entry, is_new] =
        segments_.try_emplace(shelf, Segment{shelf.first, shelf.second ? kSmallSegment : kLargeSegment});
    if (is_new) entry->second.unmapped.insert({kFirstAddress + kSpan * segments_.size(), kSpan - kLargeSegment});
    return entry->second;
  }

  // Best fit, except that a range with room to grow after it counts as that much larger.
  static std::optional<Range> cached(const Segment& segment, uint64_t size) {
    const auto& ranges = segment.free.by_size();
    auto reach = [&](auto range) { return range->first + segment.unmapped.size_at(range->second + range->first); };
    auto best = ranges.lower_bound({size, 0});
    if (best == ranges.end()) return std::nullopt;
    while (std::next(best) != ranges.end() && reach(std::next(best)) < reach(best)) ++best;
    return Range{best->second, best->first};
  }

  // Fills the lowest run of free and unmapped addresses that is long enough.
  Range expand(Segment& segment, uint64_t size) {
    // The limit is tested against the segment that the request would have had without expansion.
    if (total_ + segment_size(size) > limit_) throw Exhausted{Reason::PoolLimit};
    for (auto [hole, hole_size] : segment.unmapped.by_address()) {
      uint64_t start = hole, end = hole;
      if (auto before = segment.free.by_address().lower_bound(hole); before != segment.free.by_address().begin()) {
        if (--before; before->first + before->second == hole) start = before->first;
      }
      while (uint64_t step = segment.unmapped.size_at(end) + segment.free.size_at(end)) end += step;
      if (end - start < size) continue;
      while (segment.free.size_at(start) < size) {
        const uint64_t mapped = segment.free.size_at(start);
        const Range gap{start + mapped, segment.unmapped.size_at(start + mapped)};
        map(segment, gap, std::min(gap.size, round_up(size - mapped, segment.page)));
      }
      return {start, segment.free.size_at(start)};
    }
    throw Exhausted{Reason::CardFull};
  }

  void map(Segment& segment, Range gap, uint64_t size) {
    if (!card_.has_room(size)) throw Exhausted{Reason::CardFull};
    card_.take(size);
    card_.reserve(size);
    total_ += size;
    log_pages(Op::Alloc, {gap.address, size}, segment.page);
    segment.free.insert({segment.unmapped.cut(gap, size), size});
  }

  void unmap_inside(Segment& segment, Range range) {
    const uint64_t start = round_up(range.address, segment.page), end = range.end() / segment.page * segment.page;
    if (start >= end) return;
    segment.free.erase(range);
    if (start > range.address) segment.free.insert({range.address, start - range.address});
    if (end < range.end()) segment.free.insert({end, range.end() - end});
    segment.unmapped.insert({start, end - start});
    card_.give_back(end - start);
    card_.unreserve(end - start);
    total_ -= end - start;
    card_.log(Op::StreamSync, segment.stream);
    log_pages(Op::Free, {start, end - start}, segment.page);
  }

  void log_pages(Op op, Range range, uint64_t page) {
    for (uint64_t address = range.address; address < range.end(); address += page) {
      card_.log({card_.request, op, kNone, kNone, address, page, Memory::Device, flag::Virtual});
    }
  }

  Card& card_;
  std::map<Shelf, Segment> segments_;
  std::unordered_map<uint64_t, Loan> loans_;
  uint64_t total_ = 0, limit_;
};

const Model kCupy("cupy", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<CuPy>(card, *upstream, options[0]);
});

const Model kTorch("torch", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  const uint64_t limit = options[0], max_split = options[1], is_expandable = options[2];
  if (is_expandable) return std::make_unique<ExpandableTorch>(card, limit);
  return std::make_unique<Torch>(card, *upstream, limit, max_split);
});

}  // namespace
}  // namespace allotrace::models
