// CuPy's memory pool and PyTorch's caching allocator. In both, a block goes back to the stream that allocated it.
#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

constexpr uint64_t kUnit = 512;
// PyTorch keeps small and large requests apart, each in segments of their own size.
constexpr uint64_t kSmall = kMiB, kSmallSegment = 2 * kMiB, kLargeSegment = 20 * kMiB, kOwnSegment = 10 * kMiB;

// The options of PyTorch's allocator. replay/torch_settings.py explains them.
struct TorchSettings {
  uint64_t max_split, divisions, collect_millionths, large_segment, rounding;

  uint64_t rounded(uint64_t size) const {
    const int power = 63 - __builtin_clzll(size), log_divisions = divisions >> 4 * std::clamp(power - 20, 0, 15) & 15;
    const bool is_divided = log_divisions && size > kUnit << log_divisions;
    return round_up(size, is_divided ? uint64_t{1} << (power - log_divisions) : kUnit);
  }

  uint64_t segment_size(uint64_t size) const {
    if (size <= kSmall) return kSmallSegment;
    return size < kOwnSegment ? large_segment : round_up(size, 2 * kMiB);
  }

  bool is_oversized(Range range, uint64_t size) const {
    return range.size >= (size < max_split ? max_split : size + rounding);
  }
};

using Shelf = std::pair<int32_t, bool>;  // CuPy's handle or PyTorch's stream, and whether it is for small requests

uint64_t key_of(Shelf shelf) { return 2 * int64_t(shelf.first) + shelf.second; }

struct Loan {
  FreeList* list;
  uint64_t size;  // more than was asked for, when the rest was not worth splitting off
};

// Keeps slabs until the card or its own limit stops it, and then gives back the wholly free ones.
class Cache : public Layer {
 public:
  Cache(Card& card, Resource& upstream, uint64_t limit) : Layer(card, upstream), limit_(limit) {}

  void deallocate(uint64_t address, uint64_t, Stream) override {
    const Loan loan = loans_.erase(address);
    const Range joined = loan.list->insert({address, loan.size}, &slabs_);
    if (clock_) idle_since_[joined.address] = clock_;
  }

  void set_max(uint64_t limit) override { limit_ = limit; }

  void adopt(Range slab, Stream stream, bool is_small) override {
    FreeList& list = list_of(shelf_for(stream, is_small));
    adopted_[new_slab(list, slab.size).address] = &list;
  }

  uint64_t place(Range block) override {
    const auto after = adopted_.upper_bound(block.address);
    if (after == adopted_.begin() || !std::prev(after)->second->carve(block)) return 0;
    loans_[block.address] = {std::prev(after)->second, block.size};
    return block.address;
  }

  void charge(uint64_t size) override {
    if (is_over_limit(size) || !card_.has_room(size)) trim();
    if (is_over_limit(size)) throw Exhausted{Reason::PoolLimit};
    total_ += size;
  }

  void discharge(uint64_t size) override { total_ -= size; }

  void trim() override {
    for (auto& [shelf, list] : lists_) {
      for (Range slab : list.whole(slabs_)) give_back(list, slab);
    }
  }

 protected:
  virtual Shelf shelf_for(Stream stream, bool is_small) const = 0;

  FreeList& list_of(Shelf shelf) {
    FreeList*& list = shelves_[key_of(shelf)];
    return *(list = list ? list : &lists_[shelf]);
  }

  bool is_over_limit(uint64_t size) const { return size > limit_ || total_ > limit_ - size; }

  uint64_t lend(FreeList& list, Range range, uint64_t size) {
    loans_[range.address] = {&list, size};
    return list.cut(range, size);
  }

  // Returns 0 if nothing fits.
  uint64_t lend_best(FreeList& list, uint64_t size) {
    const uint64_t address = list.cut_best(size);
    if (address) loans_[address] = {&list, size};
    return address;
  }

  Range new_slab(FreeList& list, uint64_t size) {
    if (is_over_limit(size)) throw Exhausted{Reason::PoolLimit};
    const uint64_t address = upstream_.allocate(size, card_.default_stream);
    slabs_[address] = size;
    total_ += size;
    return list.insert({address, size}, &slabs_);
  }

  std::optional<Range> try_new_slab(FreeList& list, uint64_t size) {
    try {
      return new_slab(list, size);
    } catch (const Exhausted&) {
      return std::nullopt;
    }
  }

  void give_back(FreeList& list, Range slab) {
    upstream_.deallocate(slab.address, slab.size, card_.default_stream);
    list.erase(slab);
    slabs_.erase(slab.address);
    idle_since_.erase(slab.address);
    total_ -= slab.size;
  }

  std::map<Shelf, FreeList> lists_;
  Slabs slabs_;
  uint64_t limit_, total_ = 0;
  // For PyTorch's garbage collection: a count of large requests, and what it was when each range became free.
  uint64_t clock_ = 0;
  std::unordered_map<uint64_t, uint64_t> idle_since_;

 private:
  Hashed<FreeList*> shelves_;  // a quicker way into `lists_`
  Hashed<Loan> loans_;
  std::map<uint64_t, FreeList*> adopted_;
};

// Among free ranges of one size CuPy takes the one whose Python object lies lowest, which no model can know.
class CuPy final : public Cache {
 public:
  using Cache::Cache;

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = round_up(size, kUnit);
    FreeList& list = list_of(shelf_for(stream, false));
    if (const uint64_t address = card_.block_hint ? 0 : lend_best(list, size)) return address;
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

 private:
  Shelf shelf_for(Stream stream, bool) const override { return {stream.handle, false}; }
};

class Torch final : public Cache {
 public:
  Torch(Card& card, Resource& upstream, uint64_t limit, const TorchSettings& settings)
      : Cache(card, upstream, limit), settings_(settings) {}

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = settings_.rounded(size);
    const bool is_small = size <= kSmall;
    if (collects() && !is_small) ++clock_;
    FreeList& list = list_of(shelf_for(stream, is_small));
    auto range = list.best_fit(size);
    if (!range || settings_.is_oversized(*range, size)) range = new_segment(list, size);
    const bool splits = is_small || (size < settings_.max_split && range->size - size > kSmall);
    return lend(list, *range, splits ? size : range->size);
  }

 private:
  Shelf shelf_for(Stream stream, bool is_small) const override { return {stream.id, is_small}; }

  bool collects() const { return settings_.collect_millionths && limit_ != kUnset; }

  Range new_segment(FreeList& list, uint64_t size) {
    if (collects()) collect_garbage();
    const uint64_t bytes = settings_.segment_size(size);
    auto range = try_new_slab(list, bytes);
    if (!range && give_back_oversized(list, size)) range = try_new_slab(list, bytes);
    if (range) return *range;
    trim();
    return new_slab(list, bytes);
  }

  // Above the threshold, gives back the large segments that have been idle for longer than the mean, and repeats that.
  void collect_garbage() {
    const uint64_t threshold = limit_ * (settings_.collect_millionths / 1e6);
    while (total_ > threshold) {
      std::vector<std::tuple<FreeList*, Range, uint64_t>> idle;
      uint64_t ages = 0;
      for (auto& [shelf, list] : lists_) {
        for (auto [address, size] : list.by_address()) {
          if (shelf.second || !is_slab(slabs_, {address, size})) continue;
          ages += std::get<uint64_t>(idle.emplace_back(&list, Range{address, size}, clock_ - idle_since_[address]));
        }
      }
      if (idle.empty()) return;
      for (auto [list, slab, age] : idle) {
        if (age * idle.size() >= ages) give_back(*list, slab);
      }
    }
  }

  // Segments too large to split go first: one that covers the request, or else several, from the largest down.
  bool give_back_oversized(FreeList& list, uint64_t size) {
    const uint64_t max_split = settings_.max_split;
    if (max_split == kUnset) return false;
    const uint64_t wanted = std::max(size, max_split);
    for (uint64_t released = 0; released < wanted;) {
      auto range = list.best_fit(wanted);
      if (!range) range = list.largest();
      if (!range || range->size < max_split || !is_slab(slabs_, *range)) return false;
      give_back(list, *range);
      released += range->size;
    }
    return true;
  }

  const TorchSettings settings_;
};

// PyTorch with expandable segments: each shelf is one long range of addresses, mapped a page at a time.
class ExpandableTorch final : public Resource {
 public:
  ExpandableTorch(Card& card, uint64_t limit, const TorchSettings& settings)
      : card_(card), settings_(settings), limit_(limit) {}

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = settings_.rounded(size);
    Segment& segment = segment_for({stream.id, size <= kSmall});
    auto range = cached(segment, size);
    if (!range || settings_.is_oversized(*range, size)) {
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
    const Loan loan = loans_.erase(address);
    loan.list->insert({address, loan.size});
  }

  void trim() override {
    for (auto& [shelf, segment] : segments_) {
      const auto ranges = segment.free.by_address();
      for (auto [address, size] : ranges) unmap_inside(segment, {address, size});
    }
  }

  Memory memory() const override { return Memory::Device; }

  void set_max(uint64_t limit) override { limit_ = limit; }

  // Slabs come lowest first, and a segment's first is taken for its start.
  void adopt(Range slab, Stream stream, bool is_small) override {
    if (total_ + slab.size > limit_) throw Exhausted{Reason::PoolLimit};
    Segment& segment = segment_for({stream.id, is_small});
    if (!segment.recorded_start) segment.recorded_start = slab.address;
    const Range range{segment.start + (slab.address - segment.recorded_start), slab.size};
    if (range.size % segment.page || (range.address - segment.start) % segment.page) return;
    if (map(segment, range)) adopted_[slab.address] = &segment;
  }

  uint64_t place(Range block) override {
    const auto after = adopted_.upper_bound(block.address);
    if (after == adopted_.begin()) return 0;
    Segment& segment = *std::prev(after)->second;
    block.address += segment.start - segment.recorded_start;
    if (!segment.free.carve(block)) return 0;
    loans_[block.address] = {&segment.free, block.size};
    return block.address;
  }

  void charge(uint64_t size) override {
    if (total_ + size > limit_ || !card_.has_room(size)) trim();
    if (total_ + size > limit_) throw Exhausted{Reason::PoolLimit};
    total_ += size;
  }

  void discharge(uint64_t size) override { total_ -= size; }

 private:
  // More than any card holds.
  static constexpr uint64_t kSpan = kLargeSegment << 16;

  struct Segment {
    int32_t stream;
    uint64_t page, start = 0, recorded_start = 0;
    FreeList free = {}, unmapped = {};
  };

  Segment& segment_for(Shelf shelf) {
    Segment*& segment = shelves_[key_of(shelf)];
    if (segment) return *segment;
    const uint64_t page = shelf.second ? kSmallSegment : settings_.large_segment;
    segment = &segments_.emplace(shelf, Segment{shelf.first, page}).first->second;
    segment->start = round_up(kSpan * (segments_.size() + 1), page);
    segment->unmapped.insert({segment->start, (kSpan / page - 2) * page});
    return *segment;
  }

  // Best fit, except that a range with room to grow after it counts as that much larger.
  static std::optional<Range> cached(const Segment& segment, uint64_t size) {
    const auto reach = [&](Range range) { return range.size + segment.unmapped.size_at(range.end()); };
    auto best = segment.free.best_fit(size);
    while (best && reach(*best) > best->size) {
      const auto next = segment.free.next_best(*best);
      if (!next || reach(*next) >= reach(*best)) break;
      best = next;
    }
    return best;
  }

  // Fills the lowest run of free and unmapped addresses that is long enough.
  Range expand(Segment& segment, uint64_t size) {
    // The limit is tested against the segment that the request would have had without expansion.
    if (total_ + settings_.segment_size(size) > limit_) throw Exhausted{Reason::PoolLimit};
    for (auto [hole, hole_size] : segment.unmapped.by_address()) {
      uint64_t start = hole, end = hole;
      if (auto before = segment.free.last_before(hole); before && before->end() == hole) start = before->address;
      while (uint64_t step = segment.unmapped.size_at(end) + segment.free.size_at(end)) end += step;
      if (end - start < size) continue;
      while (segment.free.size_at(start) < size) {
        const uint64_t mapped = segment.free.size_at(start);
        const Range gap{start + mapped, segment.unmapped.size_at(start + mapped)};
        map(segment, {gap.address, std::min(gap.size, round_up(size - mapped, segment.page))});
      }
      return {start, segment.free.size_at(start)};
    }
    throw Exhausted{Reason::CardFull};
  }

  // False if some of it is mapped already.
  bool map(Segment& segment, Range range) {
    if (!card_.has_room(range.size)) throw Exhausted{Reason::CardFull};
    if (!segment.unmapped.carve(range)) return false;
    card_.take(range.size);
    card_.reserve(range.size);
    total_ += range.size;
    log_pages(Op::Alloc, range, segment.page);
    segment.free.insert(range);
    return true;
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
      card_.log(card_.call(op, {address, page}, Memory::Device, flag::Virtual));
    }
  }

  Card& card_;
  const TorchSettings settings_;
  std::map<Shelf, Segment> segments_;
  Hashed<Segment*> shelves_;  // a quicker way into `segments_`
  std::map<uint64_t, Segment*> adopted_;
  Hashed<Loan> loans_;
  uint64_t total_ = 0, limit_;
};

const Model kCupy("cupy", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<CuPy>(card, *upstream, options[0]);
});

const Model kTorch("torch", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  const auto [limit, max_split, is_expandable, divisions, collect, segment, rounding, unused] = options;
  const TorchSettings settings{max_split, divisions, collect, segment ? segment : kLargeSegment,
                               rounding ? rounding : kLargeSegment};
  if (is_expandable) return std::make_unique<ExpandableTorch>(card, limit, settings);
  return std::make_unique<Torch>(card, *upstream, limit, settings);
});

}  // namespace
}  // namespace allotrace::models
