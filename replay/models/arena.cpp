// RMM's arena resource: one slab, divided into superblocks that are lent to each stream's own arena.
// The real one keys those by handle, so a new stream may inherit a dead one's; here it starts empty.
#include <algorithm>
#include <unordered_map>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

constexpr uint64_t kSuperblock = kMiB;  // the smallest one; larger requests skip the streams' arenas
constexpr int32_t kGlobal = INT32_MIN;  // in place of a stream

class Arena final : public Layer {
 public:
  Arena(Card& card, Resource& upstream, uint64_t size) : Layer(card, upstream) {
    size -= size % kRmmAlignment;
    add_empty({upstream.allocate(size, card.default_stream), size});
    card.log(Op::StreamSync, card.default_stream.id);
  }

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = round_up(size, kRmmAlignment);
    if (uint64_t address = take(size, stream.id)) return address;
    card_.log(Op::DeviceSync);
    recall_superblocks();
    if (uint64_t address = take(size, stream.id)) return address;
    throw Exhausted{Reason::ArenaFull};
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    size = round_up(size, kRmmAlignment);
    const Place place = std::prev(superblocks_.upper_bound(address));
    Superblock& home = place->second;
    if (size > kSuperblock) card_.log(Op::StreamSync, stream.id);
    const bool is_at_hand = home.owner == stream.id || (size > kSuperblock && home.owner == kGlobal);
    if (!is_at_hand) card_.log(Op::StreamSync, stream.id);
    home.free.insert({address, size});
    with_room_[home.owner].emplace(place->first, &home);
    if (home.owner == kGlobal) join_if_empty(place);
  }

 private:
  struct Superblock {
    uint64_t size;
    int32_t owner = kGlobal;
    FreeList free = {};

    bool is_empty() const { return free.largest() == size; }
  };
  using Place = std::map<uint64_t, Superblock>::iterator;

  uint64_t take(uint64_t size, int32_t stream) {
    const int32_t owner = size > kSuperblock ? kGlobal : stream;
    Place place = first_fit(owner, size);
    if (place == superblocks_.end() && owner != kGlobal) place = first_fit(kGlobal, size);
    if (place == superblocks_.end()) return 0;
    if (place->second.owner == kGlobal) place = split(place, std::max(size, kSuperblock));
    hand_to(place, owner);
    FreeList& free = place->second.free;
    const uint64_t address = free.cut(*free.first_fit(size), size);
    if (!free.largest()) with_room_[owner].erase(place->first);
    return address;
  }

  Place first_fit(int32_t owner, uint64_t size) {
    for (auto [address, superblock] : with_room_[owner]) {
      if (superblock->free.largest() >= size) return superblocks_.find(address);
    }
    return superblocks_.end();
  }

  // Only an empty superblock is split, and only if both parts are large enough to be one.
  Place split(Place place, uint64_t size) {
    if (!place->second.is_empty() || place->second.size < size + kSuperblock) return place;
    const Range whole = remove(place);
    add_empty({whole.address + size, whole.size - size});
    return add_empty({whole.address, size});
  }

  void hand_to(Place place, int32_t owner) {
    Superblock& superblock = place->second;
    if (superblock.owner == owner) return;
    if (with_room_[superblock.owner].erase(place->first)) with_room_[owner].emplace(place->first, &superblock);
    superblock.owner = owner;
  }

  void recall_superblocks() {
    for (Place place = superblocks_.begin(); place != superblocks_.end(); ++place) {
      hand_to(place, kGlobal);
      place = join_if_empty(place);
    }
  }

  Place join_if_empty(Place place) {
    auto is_idle = [](Place some) { return some->second.owner == kGlobal && some->second.is_empty(); };
    if (!is_idle(place)) return place;
    Range joined{place->first, place->second.size};
    if (Place next = std::next(place); next != superblocks_.end() && is_idle(next)) joined.size += remove(next).size;
    if (place != superblocks_.begin() && is_idle(std::prev(place))) {
      const Range previous = remove(std::prev(place));
      joined = {previous.address, previous.size + joined.size};
    }
    if (joined.size == place->second.size) return place;
    remove(place);
    return add_empty(joined);
  }

  Place add_empty(Range range) {
    const Place place = superblocks_.emplace(range.address, Superblock{range.size}).first;
    place->second.free.insert(range);
    with_room_[kGlobal].emplace(range.address, &place->second);
    return place;
  }

  Range remove(Place place) {
    const Range range{place->first, place->second.size};
    with_room_[kGlobal].erase(range.address);
    superblocks_.erase(place);
    return range;
  }

  std::map<uint64_t, Superblock> superblocks_;                              // they tile the slab
  std::unordered_map<int32_t, std::map<uint64_t, Superblock*>> with_room_;  // by owner
};

const Model kArena("arena", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<Arena>(card, *upstream, options[0]);
});

}  // namespace
}  // namespace allotrace::models
