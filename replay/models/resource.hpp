// What every allocator model has in common. replay/requests.py explains the tables.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "generated/models.hpp"

namespace allotrace::models {

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kRmmAlignment = 256;

inline uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

// `handle` stands for the CUDA handle, which a later stream may inherit.
struct Stream {
  int32_t id, handle;
};

// Thrown through the chain of resources, as the real ones throw.
struct Exhausted {
  Reason reason;
};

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
