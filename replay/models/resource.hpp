// What every allocator model has in common. replay/requests.py explains the tables.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "schema.hpp"

namespace allotrace::models {

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kRmmAlignment = 256;
constexpr uint64_t kUnset = UINT64_MAX;

inline uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

// `handle` stands for the CUDA handle, which a later stream may inherit.
struct Stream {
  int32_t id, handle;
};

enum class Reason : uint8_t { None, CardFull, PoolLimit, TooLarge, ArenaFull };

// Thrown through the chain of resources, as the real ones throw.
struct Exhausted {
  Reason reason;
};

#pragma pack(push, 1)
struct Call {
  int32_t request = kNone;
  Op op;
  int32_t stream = kNone, event = kNone;
  uint64_t address = 0, size = 0;
  Memory memory = Memory::Unknown;
  uint32_t flags = 0;
  int16_t result = 0;
  int64_t value = 0;
};
#pragma pack(pop)

// The device under the models: it counts their bytes and logs their CUDA calls.
class Card {
 public:
  Card(uint64_t capacity, Stream default_stream, bool logs)
      : default_stream(default_stream), capacity_(capacity), logs_(logs) {}

  const Stream default_stream;
  int32_t request = kNone;  // the one being served
  // When the models are being checked, what a real run left to chance: where the driver put this request's slab, which
  // of several equal gaps the block got, and the order of the streams' events by handle.
  uint64_t slab_hint = 0, block_hint = 0;
  std::vector<int32_t> stream_order;
  std::vector<Call> calls;
  uint64_t peak_reserved = 0, peak_used = 0;

  bool has_room(uint64_t size) const { return capacity_ == kUnset || size <= capacity_ - used_; }
  int64_t free_bytes() const { return capacity_ == kUnset ? 0 : capacity_ - used_; }

  // Device memory, whoever takes it.
  void take(uint64_t size) { peak_used = std::max(peak_used, used_ += size); }
  void give_back(uint64_t size) { used_ -= size; }

  // The allocator's memory, device or managed.
  void reserve(uint64_t size) { peak_reserved = std::max(peak_reserved, reserved_ += size); }
  void unreserve(uint64_t size) { reserved_ -= size; }

  void log(Op op, int32_t stream = kNone, int32_t event = kNone) { log({request, op, stream, event}); }
  void log(const Call& call) {
    if (logs_) calls.push_back(call);
  }

  int32_t new_event() {
    log(Op::EventCreate, kNone, events_);
    return events_++;
  }

 private:
  uint64_t capacity_, used_ = 0, reserved_ = 0;
  int32_t events_ = 0;
  bool logs_;
};

class Resource {
 public:
  virtual ~Resource() = default;
  // An empty request gets address 0.
  virtual uint64_t allocate(uint64_t size, Stream stream) = 0;
  virtual void deallocate(uint64_t address, uint64_t size, Stream stream) = 0;
  // The program asked its allocator to give back what it does not use.
  virtual void trim() {}
  virtual Memory memory() const = 0;
};

using Owned = std::unique_ptr<Resource>;

// A resource that gets its memory from another.
class Layer : public Resource {
 public:
  Layer(Card& card, Resource& upstream) : card_(card), upstream_(upstream) {}
  Memory memory() const override { return upstream_.memory(); }

 protected:
  Card& card_;
  Resource& upstream_;
};

Owned make_cuda(Card& card, Memory memory);
Owned make_async(Card& card, uint64_t initial);
Owned make_prefetch(Card& card, Resource& upstream);
Owned make_pool(Card& card, Resource& upstream, uint64_t initial, uint64_t maximum);
Owned make_fixed(Card& card, Resource& upstream, uint64_t block_size, uint64_t count);
Owned make_binning(Card& card, Resource& upstream, uint64_t smallest, uint64_t largest);
Owned make_arena(Card& card, Resource& upstream, uint64_t size);
Owned make_cupy(Card& card, Resource& upstream, uint64_t limit);
Owned make_torch(Card& card, Resource& upstream, uint64_t limit, uint64_t max_split);
Owned make_expandable_torch(Card& card, uint64_t limit);

}  // namespace allotrace::models
