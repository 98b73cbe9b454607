// RMM's pool, fixed-size and binning resources, as of release 26.10.
#include <algorithm>
#include <list>

#include "free_list.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

// Each stream has a free list and an event, which every free records. A stream that takes from another's list
// waits for that event.
template <class List>
class StreamOrdered : public Layer {
 public:
  using Layer::Layer;

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (!size) return 0;
    Known& known = known_of(stream);
    const Key key = known.key;
    size = round_up(size, kRmmAlignment);
    if (size > largest_request()) throw Exhausted{Reason::TooLarge};
    List& own = list_of(known);
    if (uint64_t address = take(own, size)) return address;
    for (auto& [other, list] : lists_) {
      if (uint64_t address = other == key ? 0 : take(list.ranges, size)) {
        card_.log(Op::StreamWait, stream.id, other.second);
        return address;
      }
    }
    for (auto other = lists_.begin(); other != lists_.end();) {
      if (other->first == key) {
        ++other;
        continue;
      }
      card_.log(Op::StreamWait, stream.id, other->first.second);
      card_.log(Op::EventRecord, stream.id, key.second);
      merge(own, other->second.ranges);
      streams_[other->second.stream].list = nullptr;
      other = lists_.erase(other);
      if (uint64_t address = take(own, size)) return address;
    }
    grow(own, size, stream);
    return take(own, size);
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    Known& known = known_of(stream);
    card_.log(Op::EventRecord, stream.id, known.key.second);
    put(list_of(known), {address, round_up(size, kRmmAlignment)});
  }

 protected:
  List& list_of(Stream stream) { return list_of(known_of(stream)); }

 private:
  virtual uint64_t largest_request() const { return kUnset; }
  virtual uint64_t take(List& list, uint64_t size) = 0;
  virtual void put(List& list, Range range) = 0;
  virtual void merge(List& into, List& from) = 0;
  virtual void grow(List& list, uint64_t size, Stream stream) = 0;

  // A list's place in the search, and its event. RMM goes by the events' handles, which mostly rise.
  using Key = std::pair<int32_t, int32_t>;

  struct Known {
    int32_t stream;
    Key key;
    List* list;  // null while it has none
  };
  struct Listed {
    int32_t stream;
    List ranges;
  };

  Known& known_of(Stream stream) {
    Known* known = streams_.find(stream.id);
    return known ? *known : meet(stream);
  }

  [[gnu::noinline]] Known& meet(Stream stream) {
    const auto& order = card_.stream_order;
    const Key key{std::find(order.begin(), order.end(), stream.id) - order.begin(), card_.new_event()};
    return streams_[stream.id] = {stream.id, key, nullptr};
  }

  List& list_of(Known& known) { return known.list ? *known.list : new_list(known); }

  [[gnu::noinline]] List& new_list(Known& known) {
    return *(known.list = &(lists_[known.key] = {known.stream, {}}).ranges);
  }

  Hashed<Known> streams_;
  std::map<Key, Listed> lists_;
};

class Pool final : public StreamOrdered<FreeList> {
 public:
  Pool(Card& card, Resource& upstream, uint64_t initial, uint64_t maximum)
      : StreamOrdered(card, upstream), maximum_(maximum) {
    if (!initial) return;
    const Range slab = new_slab(initial, card.default_stream);
    put(list_of(card.default_stream), slab);
  }

  void set_max(uint64_t maximum) override { maximum_ = std::max(maximum, size_); }

  // Which stream freed each gap is not known.
  void adopt(Range slab, Stream, bool) override {
    if (slab.size > maximum_ - size_) throw Exhausted{Reason::PoolLimit};
    put(list_of(card_.default_stream), new_slab(slab.size, card_.default_stream));
  }

  uint64_t place(Range block) override {
    return list_of(card_.default_stream).carve({block.address, round_up(block.size, kRmmAlignment)}) ? block.address
                                                                                                     : 0;
  }

 private:
  uint64_t take(FreeList& list, uint64_t size) override { return list.cut_best(size); }

  void put(FreeList& list, Range range) override { list.insert(range, &slabs_); }

  void merge(FreeList& into, FreeList& from) override {
    if (into.by_address().size() < from.by_address().size()) std::swap(into, from);
    for (Range range : from.by_address()) put(into, range);
  }

  void grow(FreeList& list, uint64_t size, Stream stream) override {
    uint64_t attempt = std::max(size, size_);
    if (maximum_ != kUnset) {
      if (size <= maximum_) give_back_idle_slabs(list, size, stream);
      if (size > maximum_ - size_) throw Exhausted{Reason::PoolLimit};
      attempt = std::max(size, (maximum_ - size_) / 2);
    }
    for (;; attempt = std::max(size, attempt / 2)) {
      try {
        return put(list, new_slab(attempt, stream));
      } catch (const Exhausted&) {
        if (attempt == size) throw;
      }
    }
  }

  // Only until the request fits under the maximum. Every free range is in `list` by now.
  void give_back_idle_slabs(FreeList& list, uint64_t size, Stream stream) {
    if (size <= maximum_ - size_) return;
    for (Range range : list.whole(slabs_)) {
      if (size <= maximum_ - size_) return;
      upstream_.deallocate(range.address, range.size, stream);
      list.erase(range);
      size_ -= range.size;
      slabs_.erase(range.address);
    }
  }

  Range new_slab(uint64_t size, Stream stream) {
    const uint64_t address = upstream_.allocate(size, stream);
    slabs_[address] = size;
    size_ += size;
    return {address, size};
  }

  Slabs slabs_;
  uint64_t size_ = 0, maximum_;
};

// A queue of equal blocks. Each entry is a run of them, so that a new chunk is one entry.
using Queue = std::list<Range>;

class Fixed final : public StreamOrdered<Queue> {
 public:
  Fixed(Card& card, Resource& upstream, uint64_t block_size, uint64_t count)
      : StreamOrdered(card, upstream), block_size_(round_up(block_size, kRmmAlignment)), count_(count) {
    Queue first;
    grow(first, block_size_, card.default_stream);
    merge(list_of(card.default_stream), first);
  }

 private:
  uint64_t largest_request() const override { return block_size_; }

  uint64_t take(Queue& queue, uint64_t) override {
    if (queue.empty()) return 0;
    const Range run = queue.front();
    queue.front() = {run.address + block_size_, run.size - block_size_};
    if (!queue.front().size) queue.pop_front();
    return run.address;
  }

  void put(Queue& queue, Range range) override { queue.push_back({range.address, block_size_}); }
  void merge(Queue& into, Queue& from) override { into.splice(into.end(), from); }

  void grow(Queue& queue, uint64_t, Stream stream) override {
    queue.push_back({upstream_.allocate(block_size_ * count_, stream), block_size_ * count_});
  }

  uint64_t block_size_, count_;
};

class Binning final : public Layer {
 public:
  Binning(Card& card, Resource& upstream, uint64_t smallest, uint64_t largest) : Layer(card, upstream) {
    for (uint64_t size = smallest; size <= largest; size *= 2) {
      bins_.emplace_back(size, std::make_unique<Fixed>(card, upstream, size, kBlocksPerChunk));
    }
  }

  uint64_t allocate(uint64_t size, Stream stream) override { return bin_for(size).allocate(size, stream); }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    bin_for(size).deallocate(address, size, stream);
  }

 private:
  static constexpr uint64_t kBlocksPerChunk = 128;

  Resource& bin_for(uint64_t size) {
    if (bins_.empty() || size > bins_.back().first) return upstream_;
    return *std::partition_point(bins_.begin(), bins_.end(), [&](auto& bin) { return bin.first < size; })->second;
  }

  std::vector<std::pair<uint64_t, Owned>> bins_;  // by block size
};

const Model kPool("pool", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<Pool>(card, *upstream, options[0], options[1]);
});

const Model kFixed("fixed", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<Fixed>(card, *upstream, options[0], options[1]);
});

const Model kBinning("binning", [](Card& card, Resource* upstream, const Options& options) -> Owned {
  return std::make_unique<Binning>(card, *upstream, options[0], options[1]);
});

}  // namespace
}  // namespace allotrace::models
