// The resources that go straight to CUDA, and RMM's prefetch adaptor.
#include <algorithm>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

constexpr int16_t kInvalidValue = 1, kOutOfMemory = 2;
constexpr uint64_t kDriverAlignment = 512, kPage = 2 * kMiB, kRegion = 32 * kMiB;

// Where cudaMalloc might put things: it takes regions from the top of the address space down, and fills each from the
// bottom up. Pools break ties by address, and the real ones depend on everything else that the process has mapped.
class AddressSpace {
 public:
  uint64_t take(uint64_t size) {
    if (size > kMiB) return take_pages(round_up(size, kPage));
    size = round_up(size, kDriverAlignment);
    if (!crumbs_.best_fit(size)) crumbs_.insert(add(shared_pages_, {take_pages(kPage), kPage}), shared_pages_);
    return crumbs_.cut(*crumbs_.best_fit(size), size);
  }

  void give_back(uint64_t address, uint64_t size) {
    if (size > kMiB) return give_back_pages({address, round_up(size, kPage)});
    const Range joined = crumbs_.insert({address, round_up(size, kDriverAlignment)}, shared_pages_);
    if (joined.size < kPage) return;
    crumbs_.erase(joined);
    shared_pages_.erase(joined.address);
    give_back_pages(joined);
  }

 private:
  static constexpr uint64_t kTop = 0x7F00'0000'0000;

  static Range add(Slabs& slabs, Range range) {
    slabs[range.address] = range.size;
    return range;
  }

  uint64_t take_pages(uint64_t size) {
    if (!pages_.best_fit(size)) pages_.insert(add(regions_, new_region(round_up(size, kRegion))), regions_);
    return pages_.cut(*pages_.best_fit(size), size);
  }

  void give_back_pages(Range range) {
    const Range joined = pages_.insert(range, regions_);
    auto region = regions_.find(joined.address);
    if (region == regions_.end() || region->second != joined.size) return;
    pages_.erase(joined);
    regions_.erase(region);
    // Depths below the top, so that the first gap that fits is the highest.
    gaps_.insert({kTop - joined.end(), joined.size});
  }

  Range new_region(uint64_t size) {
    if (auto gap = gaps_.first_fit(size)) return {kTop - gaps_.cut(*gap, size) - size, size};
    if (size >= kTop - depth_) throw Exhausted{Reason::CardFull};
    return {kTop - (depth_ += size), size};
  }

  FreeList crumbs_, pages_, gaps_;
  Slabs shared_pages_, regions_;
  uint64_t depth_ = 0;
};

class Cuda final : public Resource {
 public:
  Cuda(Card& card, Memory memory) : card_(card), memory_(memory) {}

  uint64_t allocate(uint64_t size, Stream) override {
    if (!size) return 0;
    if (on_card() && !card_.has_room(size)) {
      card_.log({card_.request, Op::Alloc, kNone, kNone, 0, size, memory_, 0, kOutOfMemory, card_.free_bytes()});
      throw Exhausted{Reason::CardFull};
    }
    const bool is_hinted = card_.slab_hint && hinted_.insert(card_.slab_hint).second;
    const uint64_t address = is_hinted ? card_.slab_hint : addresses_.take(size);
    if (on_card()) card_.take(size);
    card_.reserve(size);
    card_.log({card_.request, Op::Alloc, kNone, kNone, address, size, memory_});
    return address;
  }

  void deallocate(uint64_t address, uint64_t size, Stream) override {
    if (!hinted_.erase(address)) addresses_.give_back(address, size);
    if (on_card()) card_.give_back(size);
    card_.unreserve(size);
    card_.log({card_.request, Op::Free, kNone, kNone, address, size, memory_});
  }

  Memory memory() const override { return memory_; }

 private:
  bool on_card() const { return memory_ == Memory::Device; }

  Card& card_;
  Memory memory_;
  AddressSpace addresses_;
  std::set<uint64_t> hinted_;
};

// An estimate, since what CUDA's own pool reuses depends on timing: best fit in one range that grows 32 MiB at a time.
// On a full card the real one remaps idle pages to close its gaps, so only the live bytes must fit.
class Async final : public Resource {
 public:
  Async(Card& card, uint64_t initial) : card_(card) {
    if (initial) deallocate(allocate(initial, card.default_stream), initial, card.default_stream);
  }

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    const uint64_t rounded = round_up(size, kDriverAlignment);
    const uint64_t needed = std::max(round_up(in_use_ + rounded, kRegion), reserved_) - reserved_;
    Call call{card_.request, Op::Alloc, stream.id, kNone, 0, size, Memory::Device, flag::Async};
    if (!card_.has_room(needed)) {
      call.result = kOutOfMemory;
      call.value = card_.free_bytes();
      card_.log(call);
      throw Exhausted{Reason::CardFull};
    }
    if (!free_.best_fit(rounded)) extend(rounded);
    call.address = free_.cut(*free_.best_fit(rounded), rounded);
    const uint64_t more = card_.has_room(extent_ - reserved_) ? extent_ - reserved_ : needed;
    card_.take(more);
    card_.reserve(more);
    reserved_ += more;
    in_use_ += rounded;
    card_.log(call);
    return call.address;
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    free_.insert({address, round_up(size, kDriverAlignment)});
    in_use_ -= round_up(size, kDriverAlignment);
    card_.log({card_.request, Op::Free, stream.id, kNone, address, size, Memory::Device, flag::Async});
  }

  Memory memory() const override { return Memory::Device; }

 private:
  static constexpr uint64_t kStart = uint64_t{1} << 34, kMaxExtent = uint64_t{1} << 47;

  void extend(uint64_t size) {
    const auto last = free_.by_address().rbegin();
    const bool is_at_end = last != free_.by_address().rend() && last->first + last->second == kStart + extent_;
    const uint64_t more = round_up(size - (is_at_end ? last->second : 0), kRegion);
    if (extent_ + more > kMaxExtent) throw Exhausted{Reason::CardFull};
    free_.insert({kStart + extent_, more});
    extent_ += more;
  }

  Card& card_;
  FreeList free_;
  uint64_t in_use_ = 0, reserved_ = 0, extent_ = 0;
};

class Prefetch final : public Layer {
 public:
  using Layer::Layer;

  uint64_t allocate(uint64_t size, Stream stream) override {
    const uint64_t address = upstream_.allocate(size, stream);
    const Memory kind = address ? memory() : Memory::Unmapped;
    const int16_t result = kind == Memory::Managed ? 0 : kInvalidValue;
    card_.log({card_.request, Op::Prefetch, stream.id, kNone, address, size, kind, flag::Runtime, result});
    return address;
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    upstream_.deallocate(address, size, stream);
  }
};

const Model kCuda("cuda", [](Card& card, Resource*, const Options&) -> Owned {
  return std::make_unique<Cuda>(card, Memory::Device);
});

const Model kManaged("managed", [](Card& card, Resource*, const Options&) -> Owned {
  return std::make_unique<Cuda>(card, Memory::Managed);
});

const Model kAsync("async", [](Card& card, Resource*, const Options& options) -> Owned {
  return std::make_unique<Async>(card, options[0]);
});

const Model kPrefetch("prefetch", [](Card& card, Resource* upstream, const Options&) -> Owned {
  return std::make_unique<Prefetch>(card, *upstream);
});

}  // namespace
}  // namespace allotrace::models
