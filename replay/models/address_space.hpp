// The addresses that the models' slabs get.
#pragma once

#include <map>

#include "free_list.hpp"
#include "generated/models.hpp"

namespace allotrace::models {

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kDriverAlignment = 512, kPage = 2 * kMiB, kRegion = 32 * kMiB;

inline uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

// Thrown through the chain of resources, as the real ones throw.
struct Exhausted {
  Reason reason;
};

// Where cudaMalloc might put things: it takes regions from the top of the address space down, and fills each from the
// bottom up. Pools break ties by address, and the real ones depend on everything else that the process has mapped.
class AddressSpace {
 public:
  // `hint` is where a real run put it, which is followed unless that place is taken.
  uint64_t take(uint64_t size, uint64_t hint) {
    const auto next = hinted_.lower_bound(hint + size);
    if (hint && (next == hinted_.begin() || std::prev(next)->first + std::prev(next)->second <= hint)) {
      hinted_[hint] = size;
      return hint;
    }
    if (size > kMiB) return take_pages(round_up(size, kPage));
    size = round_up(size, kDriverAlignment);
    if (const uint64_t address = crumbs_.cut_best(size)) return address;
    crumbs_.insert(add(shared_pages_, {take_pages(kPage), kPage}), &shared_pages_);
    return crumbs_.cut_best(size);
  }

  void give_back(uint64_t address, uint64_t size) {
    if (hinted_.erase(address)) return;
    if (size > kMiB) return give_back_pages({address, round_up(size, kPage)});
    const Range joined = crumbs_.insert({address, round_up(size, kDriverAlignment)}, &shared_pages_);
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
    if (const uint64_t address = pages_.cut_best(size)) return address;
    pages_.insert(add(regions_, new_region(round_up(size, kRegion))), &regions_);
    return pages_.cut_best(size);
  }

  void give_back_pages(Range range) {
    const Range joined = pages_.insert(range, &regions_);
    if (!is_slab(regions_, joined)) return;
    pages_.erase(joined);
    regions_.erase(joined.address);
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
  std::map<uint64_t, uint64_t> hinted_;
  uint64_t depth_ = 0;
};

}  // namespace allotrace::models
