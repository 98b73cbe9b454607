// The resources that go straight to CUDA, and RMM's prefetch adaptor.
#include <algorithm>
#include <set>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

constexpr int16_t kInvalidValue = 1, kOutOfMemory = 2;

[[noreturn]] void fail(Card& card, Call call) {
  call.result = kOutOfMemory;
  call.value = card.free_bytes();
  card.log(call);
  throw Exhausted{Reason::CardFull};
}

class Cuda final : public Resource {
 public:
  Cuda(Card& card, Memory memory) : card_(card), memory_(memory) {}

  uint64_t allocate(uint64_t size, Stream) override {
    if (!size) return 0;
    Call call = card_.call(Op::Alloc, {0, size}, memory_);
    if (on_card() && !card_.has_room(size)) fail(card_, call);
    call.address = card_.addresses.take(size, card_.slab_hint);
    if (on_card()) card_.take(size);
    card_.reserve(size);
    card_.log(call);
    return call.address;
  }

  void deallocate(uint64_t address, uint64_t size, Stream) override {
    card_.addresses.give_back(address, size);
    if (on_card()) card_.give_back(size);
    card_.unreserve(size);
    card_.log(card_.call(Op::Free, {address, size}, memory_));
  }

  Memory memory() const override { return memory_; }

 private:
  bool on_card() const { return memory_ == Memory::Device; }

  Card& card_;
  Memory memory_;
};

// An estimate, since what CUDA's own pool reuses depends on timing: best fit in one range that grows 32 MiB at a time.
// On a full card the real one remaps idle pages to close its gaps, so only the live bytes must fit.
class Async final : public Resource {
 public:
  Async(Card& card, uint64_t initial)
      : card_(card), start_((uint64_t{1} << 34) + (uint64_t(card.allocator % 16) << 41)) {
    if (initial) deallocate(allocate(initial, card.default_stream), initial, card.default_stream);
  }

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    const uint64_t rounded = round_up(size, kDriverAlignment);
    const uint64_t needed = std::max(round_up(in_use_ + rounded, kRegion), reserved_) - reserved_;
    Call call = card_.call(Op::Alloc, {0, size}, Memory::Device, flag::Async, stream.id);
    if (!card_.has_room(needed)) fail(card_, call);
    call.address = free_.cut_best(rounded);
    if (!call.address) {
      extend(rounded);
      call.address = free_.cut_best(rounded);
    }
    const uint64_t whole = std::max(extent_, reserved_ + needed) - reserved_;
    const uint64_t more = card_.has_room(whole) ? whole : needed;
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
    card_.log(card_.call(Op::Free, {address, size}, Memory::Device, flag::Async, stream.id));
    unsettled_.insert(stream.id);
  }

  // Once its frees have run, the driver takes idle pages back for whoever needs them.
  void settle(int32_t stream) override {
    stream == kNone ? unsettled_.clear() : void(unsettled_.erase(stream));
    if (!unsettled_.empty()) return;
    const uint64_t idle = reserved_ - std::min(reserved_, round_up(in_use_, kRegion));
    card_.give_back(idle);
    card_.unreserve(idle);
    reserved_ -= idle;
    // What lies beyond the last block is no longer there to be reused.
    const Range tail = free_tail();
    if (!tail.size) return;
    const uint64_t dropped = tail.size / kRegion * kRegion;
    free_.erase(tail);
    if (tail.size > dropped) free_.insert({tail.address, tail.size - dropped});
    extent_ -= dropped;
  }

  Memory memory() const override { return Memory::Device; }

 private:
  static constexpr uint64_t kMaxExtent = uint64_t{1} << 47;

  Range free_tail() const {
    const auto last = free_.last_before(start_ + extent_);
    return last && last->end() == start_ + extent_ ? *last : Range{};
  }

  void extend(uint64_t size) {
    const uint64_t more = round_up(size - free_tail().size, kRegion);
    if (extent_ + more > kMaxExtent) throw Exhausted{Reason::CardFull};
    free_.insert({start_ + extent_, more});
    extent_ += more;
  }

  Card& card_;
  const uint64_t start_;
  FreeList free_;
  std::set<int32_t> unsettled_;
  uint64_t in_use_ = 0, reserved_ = 0, extent_ = 0;
};

class Prefetch final : public Layer {
 public:
  using Layer::Layer;

  uint64_t allocate(uint64_t size, Stream stream) override {
    const uint64_t address = upstream_.allocate(size, stream);
    const Memory kind = address ? memory() : Memory::Unmapped;
    Call call = card_.call(Op::Prefetch, {address, size}, kind, flag::Runtime, stream.id);
    call.result = kind == Memory::Managed ? 0 : kInvalidValue;
    card_.log(call);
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
