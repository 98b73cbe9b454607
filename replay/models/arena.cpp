// RMM's arena resource: one slab, divided into superblocks that are lent to each stream's own arena.
// The real one keys those by handle, so a new stream may inherit a dead one's; here it starts empty.
#include <algorithm>
#include <deque>
#include <unordered_map>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

constexpr uint64_t kSuperblock = kMiB;  // the smallest one; larger requests skip the streams' arenas

class Arena final : public Layer {
 public:
  Arena(Card& card, Resource& upstream, uint64_t size) : Layer(card, upstream) {
    size -= size % kRmmAlignment;
    slab_ = {upstream.allocate(size, card.default_stream), size};
    add_empty(slab_, nullptr, nullptr);
    card.log(Op::StreamSync, card.default_stream.id);
  }

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    size = round_up(size, kRmmAlignment);
    if (uint64_t address = take(size, stream.id)) return address;
    card_.note_arena_need(kUnset);
    card_.log(Op::DeviceSync);
    recall_superblocks();
    if (uint64_t address = take(size, stream.id)) return address;
    throw Exhausted{Reason::ArenaFull};
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    size = round_up(size, kRmmAlignment);
    Superblock& home = *homes_.erase(address);
    if (size > kSuperblock) card_.log(Op::StreamSync, stream.id);
    const bool is_at_hand = home.owner == &global_ ? size > kSuperblock : home.owner == &of_streams_[stream.id];
    if (!is_at_hand) card_.log(Op::StreamSync, stream.id);
    if (!home.has_room()) home.owner->insert({home.address, &home});
    home.free.insert({address, size});
    join_if_empty(home);
  }

 private:
  struct Superblock;
  struct Listed {
    uint64_t address;
    Superblock* superblock;

    uint64_t key() const { return address; }
  };
  using Owner = Sorted<Listed>;  // those of its superblocks that have room

  struct Superblock : Range {
    Owner* owner;
    Superblock *previous, *next;  // they tile the slab
    FreeList free;

    bool has_room() const { return free.by_address().size(); }
    bool is_empty() const { return has_room() && free.by_address().begin()->size == size; }
  };

  uint64_t take(uint64_t size, int32_t stream) {
    Owner& owner = size > kSuperblock ? global_ : of_streams_[stream];
    Superblock* home = first_fit(owner, size);
    if (!home && &owner != &global_) home = first_fit(global_, size);
    if (!home) return 0;
    if (home->owner == &global_) split(*home, std::max(size, kSuperblock));
    hand_to(*home, owner);
    const uint64_t address = home->free.cut(*home->free.first_fit(size), size);
    if (!home->has_room()) owner.erase(home->address);
    homes_[address] = home;
    return address;
  }

  static Superblock* first_fit(const Owner& owner, uint64_t size) {
    for (auto [address, superblock] : owner) {
      if (superblock->size >= size && superblock->free.best_fit(size)) return superblock;
    }
    return nullptr;
  }

  // Only an empty superblock is split, and only if both parts are large enough to be one.
  void split(Superblock& whole, uint64_t size) {
    const bool splits = whole.is_empty() && whole.size >= size + kSuperblock;
    if (!whole.next) card_.note_arena_need(splits ? whole.address - slab_.address + size + kSuperblock : kUnset);
    if (!splits) return;
    add_empty({whole.address + size, whole.size - size}, &whole, whole.next);
    resize_empty(whole, size);
  }

  static void hand_to(Superblock& superblock, Owner& owner) {
    if (superblock.owner == &owner) return;
    if (superblock.owner->erase(superblock.address)) owner.insert({superblock.address, &superblock});
    superblock.owner = &owner;
  }

  void recall_superblocks() {
    // The first that was made is never joined into another, as none lies before it.
    for (Superblock* each = &superblocks_.front(); each; each = join_if_empty(*each).next) hand_to(*each, global_);
  }

  Superblock& join_if_empty(Superblock& superblock) {
    const auto is_idle = [&](Superblock* some) { return some && some->owner == &global_ && some->is_empty(); };
    if (!is_idle(&superblock)) return superblock;
    if (is_idle(superblock.next)) take_in_next(superblock);
    return is_idle(superblock.previous) ? take_in_next(*superblock.previous) : superblock;
  }

  Superblock& take_in_next(Superblock& superblock) {
    Superblock& next = *superblock.next;
    resize_empty(superblock, superblock.size + next.size);
    if ((superblock.next = next.next)) next.next->previous = &superblock;
    global_.erase(next.address);
    next.free.erase(next);
    spare_.push_back(&next);
    return superblock;
  }

  static void resize_empty(Superblock& superblock, uint64_t size) {
    superblock.free.erase(superblock);
    superblock.size = size;
    superblock.free.insert(superblock);
  }

  void add_empty(Range range, Superblock* previous, Superblock* next) {
    if (spare_.empty()) spare_.push_back(&superblocks_.emplace_back());
    Superblock& added = *spare_.back();
    spare_.pop_back();
    static_cast<Range&>(added) = range;
    added.owner = &global_;
    if ((added.previous = previous)) previous->next = &added;
    if ((added.next = next)) next->previous = &added;
    added.free.insert(range);
    global_.insert({range.address, &added});
  }

  Range slab_;
  std::deque<Superblock> superblocks_;
  std::vector<Superblock*> spare_;  // those that were joined into others, for use again
  Hashed<Superblock*> homes_;       // of the live blocks
  Owner global_;
  std::unordered_map<int32_t, Owner> of_streams_;
};

const Model kArena("arena", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<Arena>(card, *upstream, options[0]);
});

}  // namespace
}  // namespace allotrace::models
