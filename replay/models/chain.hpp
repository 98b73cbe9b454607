// One allocator: its chain of models, with the limits that a recording or a room puts under and over it.
#pragma once

#include "resource.hpp"

namespace allotrace::models {

// Counts what passes through it, as RMM's limiting adaptor does.
class Meter final : public Layer {
 public:
  using Layer::Layer;

  uint64_t limit = kUnset;

  uint64_t allocate(uint64_t size, Stream stream) override {
    if (size && used_ + round_up(size, kRmmAlignment) > limit) throw Exhausted{Reason::PoolLimit};
    const uint64_t address = upstream_.allocate(size, stream);
    if (address) count(address, size);
    return address;
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) override {
    used_ -= round_up(size, kRmmAlignment);
    lent_.erase(address);
    upstream_.deallocate(address, size, stream);
  }

  void count(uint64_t address, uint64_t size) {
    used_ += round_up(size, kRmmAlignment);
    lent_[address] = size;
  }

  void take_back_all() {
    while (!lent_.empty()) deallocate(lent_.begin()->first, lent_.begin()->second, card_.default_stream);
  }

 private:
  uint64_t used_ = 0;
  std::map<uint64_t, uint64_t> lent_;
};

class Chain {
 public:
  // Set these before it is built. A meter costs time, so there is none unless some change needs it.
  std::vector<Level> levels;  // base first
  bool is_late = false, meters_upstream = false, meters_live = false;

  void build(Card& card) {
    Resource* below = nullptr;
    const auto add = [&](Owned resource) { below = owned_.emplace_back(std::move(resource)).get(); };
    for (const Level& level : levels) {
      add(Model::all().at(level.name)(card, below, level.options));
      models_.push_back(below);
      if (meters_upstream && !upstream_) add(meter(card, *below, upstream_, upstream_limit_));
    }
    if (meters_live) add(meter(card, *below, live_, live_limit_));
    top_ = below;
    // A first slab from CUDA's own pool is then good on every stream. Later in a run, a needless sync could hide a
    // race.
    if (!is_late || levels[0].name == std::string("async")) card.log(Op::DeviceSync);
  }

  void destroy() {
    if (top_) upstream_->take_back_all();
    top_ = nullptr;
  }

  uint64_t allocate(uint64_t size, Stream stream) {
    if (!top_) throw Exhausted{Reason::Unknown};
    return top_->allocate(size, stream);
  }

  void deallocate(uint64_t address, uint64_t size, Stream stream) {
    if (top_) top_->deallocate(address, size, stream);
  }

  uint64_t place(Range block, uint64_t size) {
    uint64_t address = 0;
    each([&](Resource& model) { address = address ? address : model.place(block); });
    if (address && live_) live_->count(address, size);
    return address;
  }

  // Only one model of a chain answers to any of Resource's optional calls.
  template <class Work>
  void each(Work work) {
    if (!top_) return;
    for (Resource* model : models_) work(*model);
  }

  void set_upstream_limit(uint64_t limit) { (upstream_ ? upstream_->limit : upstream_limit_) = limit; }
  void set_live_limit(uint64_t limit) { (live_ ? live_->limit : live_limit_) = limit; }

 private:
  static Owned meter(Card& card, Resource& upstream, Meter*& kept, uint64_t limit) {
    auto made = std::make_unique<Meter>(card, upstream);
    (kept = made.get())->limit = limit;
    return made;
  }

  std::vector<Owned> owned_;
  std::vector<Resource*> models_;
  Resource* top_ = nullptr;
  Meter *upstream_ = nullptr, *live_ = nullptr;
  uint64_t upstream_limit_ = kUnset, live_limit_ = kUnset;
};

}  // namespace allotrace::models
