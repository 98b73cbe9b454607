// What every allocator model has in common. replay/requests.py explains the tables.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "address_space.hpp"
#include "generated/models.hpp"

namespace allotrace::models {

constexpr uint64_t kRmmAlignment = 256;

// `handle` stands for the CUDA handle, which a later stream may inherit.
struct Stream {
  int32_t id, handle;
};

// Of the calls that take or give back memory, and of those that wait for the device.
inline void count(const Call& call, Totals& totals) {
  const bool is_sync = (call.op == Op::StreamSync || call.op == Op::DeviceSync) && call.request != kNone;
  totals.driver_calls += call.op == Op::Alloc || call.op == Op::Free;
  totals.syncs += is_sync || (call.op == Op::Free && !(call.flags & (flag::Async | flag::Virtual)));
}

// The device under the models: it counts their bytes and logs their CUDA calls.
class Card {
 public:
  Card(uint64_t capacity, Stream default_stream, bool logs)
      : default_stream(default_stream), logs(logs), capacity_(capacity) {}

  const Stream default_stream;
  const bool logs;                         // the calls, and the reserve after each request
  int32_t request = kNone, allocator = 0;  // the one being served, and by which
  AddressSpace addresses;
  // What a real run left to chance, where that is known: where the driver put this request's slab, which
  // of several equal gaps the block got, and the order of the streams' events by handle.
  uint64_t slab_hint = 0, block_hint = 0;
  std::vector<int32_t> stream_order;
  std::vector<Call> calls;
  Totals totals = {0, 0, 0, 0, 0, kUnset, 0};

  void set_capacity(uint64_t capacity) { capacity_ = capacity; }
  bool has_room(uint64_t size) {
    const bool fits = capacity_ == kUnset || size <= uint64_t(free_bytes());
    if (size && fits) totals.least_room = std::max(totals.least_room, used_ + size);
    if (!fits) totals.most_room = std::min(totals.most_room, used_ + size - 1);
    return fits;
  }
  int64_t free_bytes() const { return capacity_ == kUnset || used_ > capacity_ ? 0 : capacity_ - used_; }
  uint64_t reserved() const { return reserved_; }

  // Device memory, whoever takes it.
  void take(uint64_t size) { totals.peak_card = std::max(totals.peak_card, used_ += size); }
  void give_back(uint64_t size) { used_ -= size; }

  // The allocator's memory, device or managed.
  void reserve(uint64_t size) { totals.peak_reserved = std::max(totals.peak_reserved, reserved_ += size); }
  void unreserve(uint64_t size) { reserved_ -= size; }

  // Any arena of at least this size would have taken the step that this one takes; kUnset if no other would.
  void note_arena_need(uint64_t size) { totals.least_arena = std::max(totals.least_arena, size); }

  // A call of the allocator at work, for the caller to fill in and log.
  Call call(Op op, Range range = {}, Memory memory = Memory::Unknown, uint32_t flags = 0,
            int32_t stream = kNone) const {
    return {request, allocator, op, stream, kNone, range.address, range.size, memory, flags};
  }
  void log(Op op, int32_t stream = kNone, int32_t event = kNone) { log({request, allocator, op, stream, event}); }
  void log(const Call& call) {
    count(call, totals);
    if (logs) calls.push_back(call);
  }

  int32_t new_event() {
    log(Op::EventCreate, kNone, events_);
    return events_++;
  }

 private:
  uint64_t capacity_, used_ = 0, reserved_ = 0;
  int32_t events_ = 0;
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

  // The rest is for replaying a recorded allocator, and a model may do without.
  virtual void set_max(uint64_t) {}
  // The host has waited for this stream, or with kNone for the device.
  virtual void settle(int32_t) {}
  // Takes the slab that it had when the trace began.
  virtual void adopt(Range, Stream, bool /* is_small */) {}
  // Gives out these bytes of an adopted slab. Returns their address, or 0 if they are not free.
  virtual uint64_t place(Range) { return 0; }
  // Counts a private pool's slab against the limit, or no longer.
  virtual void charge(uint64_t) {}
  virtual void discharge(uint64_t) {}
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

// An allocator's options, in the order of its entry in replay/allocators.py. `upstream` is null for a base.
using Options = uint64_t[Level::kCapacity];
using Factory = Owned (*)(Card& card, Resource* upstream, const Options& options);

// Defining one of these, beside the model, makes it known by the name that a spec gives it.
struct Model {
  Model(const char* name, Factory factory) { all()[name] = factory; }
  static std::map<std::string, Factory>& all() {
    static std::map<std::string, Factory> models;
    return models;
  }
};

}  // namespace allotrace::models
