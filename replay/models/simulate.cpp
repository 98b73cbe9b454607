// Runs one device's requests through the models of its allocators.
#include "chain.hpp"
#include "engine/tables.hpp"

namespace allotrace::models {
namespace {

struct Script {
  const View<Request>& requests;
  const View<Change>& changes;
  const View<int32_t>& owners;
  const View<uint64_t>&slab_hints, &block_hints;
};

class Simulation {
 public:
  Simulation(const Setting& setting, const View<Level>& levels, const Script& script, uint64_t* addresses)
      : card(setting.capacity, {setting.default_stream, setting.default_stream}, setting.logs),
        script_(script),
        addresses_(addresses) {
    for (const Level& level : levels) {
      chains_.resize(level.allocator + 1);
      chains_.back().levels.push_back(&level);
    }
    for (const Change& change : script.changes) {
      if (change.kind == ChangeKind::Room) continue;
      Chain& chain = chains_.at(change.allocator);
      chain.is_late |= change.kind == ChangeKind::Build;
      chain.meters_upstream |= change.kind == ChangeKind::Destroy || change.kind == ChangeKind::UpstreamLimit;
      chain.meters_live |= change.kind == ChangeKind::LiveLimit;
    }
  }

  Card card;
  std::vector<Failure> failures;

  void run(uint64_t* reserved) {
    const auto& [requests, changes, owners, slab_hints, block_hints] = script_;
    if (!attempt([&] { start(); })) return;
    for (card.request = 0; card.request < requests.count; ++card.request) {
      if (!attempt([&] { apply_changes(card.request); })) return;
      const Request& request = requests[card.request];
      card.slab_hint = card.request < slab_hints.count ? slab_hints[card.request] : 0;
      card.block_hint = card.request < block_hints.count ? block_hints[card.request] : 0;
      const bool is_served = attempt([&] { serve(request); });
      reserved[card.request] = card.reserved();
      if (!is_served && !request.may_fail) return;
    }
    card.request = requests.count - 1;
    attempt([&] { apply_changes(requests.count); });
  }

 private:
  template <class Work>
  bool attempt(Work&& work) {
    try {
      work();
      return true;
    } catch (const Exhausted& exhausted) {
      failures.push_back({card.request, exhausted.reason, card.free_bytes()});
      return false;
    }
  }

  void start() {
    apply_changes(kNone);
    const View<uint64_t>& hints = script_.slab_hints;
    card.slab_hint = hints.count ? hints[hints.count - 1] : 0;
    for (card.allocator = 0; card.allocator < int32_t(chains_.size()); ++card.allocator) {
      if (!chains_[card.allocator].is_late) chains_[card.allocator].build(card);
    }
  }

  void apply_changes(int32_t before) {
    place_.reset();
    while (next_change_ < script_.changes.count && script_.changes[next_change_].request <= before) {
      apply(script_.changes[next_change_++]);
    }
  }

  void apply(const Change& change) {
    if (change.kind == ChangeKind::Room) return card.set_capacity(change.size);
    Chain& chain = chains_[card.allocator = change.allocator];
    card.slab_hint = change.address;
    const auto adopt = [&](Resource& model) {
      model.adopt({change.address, change.size}, {change.stream, change.handle}, change.is_small);
    };
    switch (change.kind) {
      case ChangeKind::Room:
        return;
      case ChangeKind::Build:
        return chain.build(card);
      case ChangeKind::Destroy:
        return chain.destroy();
      case ChangeKind::Max:
        return chain.each([&](Resource& model) { model.set_max(change.size); });
      case ChangeKind::UpstreamLimit:
        return chain.set_upstream_limit(change.size);
      case ChangeKind::LiveLimit:
        return chain.set_live_limit(change.size);
      case ChangeKind::Slab:
        return chain.each(adopt);
      case ChangeKind::IdleSlab:
        try {
          if (card.has_room(change.size)) chain.each(adopt);
        } catch (const Exhausted&) {
        }
        return;
      case ChangeKind::Place:
        place_ = Range{change.address, change.size};
        return;
      case ChangeKind::Settle:
        return chain.each([&](Resource& model) { model.settle(change.stream); });
      case ChangeKind::Trim:
        return chain.each([](Resource& model) { model.trim(); });
    }
  }

  void serve(const Request& request) {
    const bool is_held = request.kind == Kind::Hold || request.kind == Kind::Drop;
    const int32_t owner = script_.owners.count ? script_.owners[card.request] : is_held ? kNone : 0;
    Chain* const chain = owner < 0 ? nullptr : &chains_.at(card.allocator = owner);
    const uint64_t earlier = request.partner == kNone ? 0 : addresses_[request.partner];
    const Stream stream{request.stream, request.handle};
    uint64_t& address = addresses_[card.request];
    switch (request.kind) {
      case Kind::Allocate:
        if (place_) address = chain->place(*place_, request.size);
        if (!address) address = chain->allocate(request.size, stream);
        return;
      case Kind::Release:
        if (earlier) chain->deallocate(earlier, request.size, stream);
        return;
      case Kind::Trim:
        if (chain) chain->each([](Resource& model) { model.trim(); });
        return;
      case Kind::Hold:
        hold(request.size, chain, owner != kNone);
        address = 1;  // it keeps the address it had
        return;
      case Kind::Drop:
        if (earlier) drop(request.size, chain, owner != kNone);
        return;
    }
  }

  void hold(uint64_t size, Chain* chain, bool is_reserved) {
    if (chain) chain->each([&](Resource& model) { model.charge(size); });
    if (!card.has_room(size)) {
      if (chain) chain->each([&](Resource& model) { model.discharge(size); });
      throw Exhausted{Reason::CardFull};
    }
    card.take(size);
    if (is_reserved) card.reserve(size);
  }

  void drop(uint64_t size, Chain* chain, bool is_reserved) {
    if (chain) chain->each([&](Resource& model) { model.discharge(size); });
    card.give_back(size);
    if (is_reserved) card.unreserve(size);
  }

  const Script& script_;
  uint64_t* addresses_;
  std::vector<Chain> chains_;
  int64_t next_change_ = 0;
  std::optional<Range> place_;  // of the request being served
};

}  // namespace

ALLOTRACE_EXPORT int allotrace_simulate(const View<Setting>* setting, const View<Level>* levels,
                                        const View<Request>* requests, const View<Change>* changes,
                                        const View<int32_t>* owners, const View<uint64_t>* slab_hints,
                                        const View<uint64_t>* block_hints, const View<int32_t>* stream_order,
                                        Outputs* outputs) {
  const auto work = [&] {
    uint64_t* addresses = output<uint64_t>(outputs, requests->count);
    uint64_t* reserved = output<uint64_t>(outputs, requests->count);
    std::fill_n(addresses, requests->count, 0);
    std::fill_n(reserved, requests->count, 0);
    const Script script{*requests, *changes, *owners, *slab_hints, *block_hints};
    Simulation simulation((*setting)[0], *levels, script, addresses);
    simulation.card.stream_order.assign(stream_order->begin(), stream_order->end());
    simulation.run(reserved);
    output(outputs, simulation.card.calls);
    output(outputs, simulation.failures);
    *output<Totals>(outputs, 1) = {simulation.card.peak_reserved, simulation.card.peak_used};
  };
  return guarded(outputs, work, setting, levels, requests, changes, owners, slab_hints, block_hints, stream_order);
}

}  // namespace allotrace::models
