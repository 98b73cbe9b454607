// Runs one device's requests through the models of its allocators.
#include "chain.hpp"
#include "engine/tables.hpp"

namespace allotrace::models {
namespace {

// One batch. Its requests are numbered after the earlier ones whose blocks it may release.
struct Script {
  const View<Request>& requests;
  const View<Change>& changes;
  const View<int32_t>& owners;
  const View<uint64_t>&slab_hints, &block_hints;
  int32_t first;
};

class Simulation {
 public:
  // Of `changes`, only the kinds matter here. Each batch brings those that are due in it.
  Simulation(const Setting& setting, const View<Level>& levels, const View<Change>& changes)
      : card(setting.capacity, {setting.default_stream, setting.default_stream}, setting.logs) {
    for (const Level& level : levels) {
      chains_.resize(level.allocator + 1);
      chains_.back().levels.push_back(level);
    }
    for (const Change& change : changes) {
      if (change.kind == ChangeKind::Room) continue;
      Chain& chain = chains_.at(change.allocator);
      chain.is_late |= change.kind == ChangeKind::Build;
      chain.meters_upstream |= change.kind == ChangeKind::Destroy || change.kind == ChangeKind::UpstreamLimit;
      chain.meters_live |= change.kind == ChangeKind::LiveLimit;
    }
  }

  Card card;
  std::vector<Failure> failures;

  // After a failure that the program did not have, it serves nothing more.
  void run(const Script& script, uint64_t* addresses, uint64_t* reserved) {
    script_ = &script;
    addresses_ = addresses;
    next_change_ = 0;
    has_ended_ = has_ended_ || !serve_all(reserved);
  }

 private:
  bool serve_all(uint64_t* reserved) {
    const auto& [requests, changes, owners, slab_hints, block_hints, first] = *script_;
    if (!std::exchange(has_started_, true) && !attempt([&] { start(); })) return false;
    const bool is_search = !card.logs && chains_.size() == 1 && !slab_hints.count && !block_hints.count;
    for (int32_t index = 0; index < requests.count; ++index) {
      if (is_search && !attempt([&] { index = serve_plain(index); })) return false;
      if (index == requests.count) break;
      card.request = first + index;
      place_.reset();
      if (is_due(card.request) && !attempt([&] { apply_changes(card.request); })) return false;
      const Request& request = requests[index];
      card.slab_hint = index < slab_hints.count ? slab_hints[index] : 0;
      card.block_hint = index < block_hints.count ? block_hints[index] : 0;
      const bool is_served = attempt([&] { serve(request); });
      if (card.logs) reserved[card.request] = card.reserved();
      if (!is_served && !request.may_fail) return false;
    }
    card.request = first + requests.count - 1;
    return attempt([&] { apply_changes(card.request + 1); });
  }

  // Most of a search is allocations and frees that must succeed, with no change due. Returns the first other request.
  int32_t serve_plain(int32_t index) {
    const View<Request> requests = script_->requests;
    const int32_t first = script_->first, end = std::min<int64_t>(requests.count, next_due() - first);
    Chain& chain = chains_[card.allocator = 0];
    card.slab_hint = 0;
    for (uint64_t* const addresses = addresses_; index < end; ++index) {
      const Request& request = requests[index];
      if (request.may_fail) break;
      card.request = first + index;
      if (request.kind == Kind::Allocate) {
        addresses[first + index] = chain.allocate(request.size, {request.stream, request.handle});
      } else if (request.kind == Kind::Release && request.partner != kNone && addresses[request.partner]) {
        chain.deallocate(addresses[request.partner], request.size, {request.stream, request.handle});
      } else {
        break;
      }
    }
    return index;
  }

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
    const View<uint64_t>& hints = script_->slab_hints;
    card.slab_hint = hints.count ? hints[hints.count - 1] : 0;
    for (card.allocator = 0; card.allocator < int32_t(chains_.size()); ++card.allocator) {
      if (!chains_[card.allocator].is_late) chains_[card.allocator].build(card);
    }
  }

  // The request that the next change precedes.
  int64_t next_due() const {
    return next_change_ < script_->changes.count ? script_->changes[next_change_].request : int64_t{UINT32_MAX};
  }

  bool is_due(int32_t before) const { return next_due() <= before; }

  void apply_changes(int32_t before) {
    while (is_due(before)) apply(script_->changes[next_change_++]);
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
    const int32_t owner = script_->owners.count ? script_->owners[card.request - script_->first] : is_held ? kNone : 0;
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

  const Script* script_ = nullptr;
  uint64_t* addresses_ = nullptr;
  bool has_started_ = false, has_ended_ = false;
  std::vector<Chain> chains_;
  int64_t next_change_ = 0;
  std::optional<Range> place_;  // of the request being served
};

}  // namespace

ALLOTRACE_EXPORT int allotrace_simulation_new(const View<Setting>* setting, const View<Level>* levels,
                                              const View<Change>* changes, const View<int32_t>* stream_order,
                                              void** made) {
  const auto work = [&] {
    auto simulation = std::make_unique<Simulation>((*setting)[0], *levels, *changes);
    simulation->card.stream_order.assign(stream_order->begin(), stream_order->end());
    *made = simulation.release();
  };
  return guarded(nullptr, work, setting, levels, changes, stream_order);
}

ALLOTRACE_EXPORT void allotrace_simulation_delete(void* state) { delete static_cast<Simulation*>(state); }

ALLOTRACE_EXPORT int allotrace_simulate(void* state, const View<Request>* requests, const View<Change>* changes,
                                        const View<int32_t>* owners, const View<uint64_t>* slab_hints,
                                        const View<uint64_t>* block_hints, const View<uint64_t>* earlier,
                                        Outputs* outputs) {
  const auto work = [&] {
    Simulation& simulation = *static_cast<Simulation*>(state);
    const int64_t count = earlier->count + requests->count;
    uint64_t* addresses = output<uint64_t>(outputs, count);
    const int64_t logged = simulation.card.logs ? count : 0;
    uint64_t* reserved = output<uint64_t>(outputs, logged);
    std::fill_n(std::copy(earlier->begin(), earlier->end(), addresses), requests->count, 0);
    std::fill_n(reserved, logged, 0);
    const Script script{*requests, *changes, *owners, *slab_hints, *block_hints, int32_t(earlier->count)};
    // Most allocators make a call or none for each request. Pages that are not written cost nothing.
    simulation.card.calls.reserve(logged ? requests->count + requests->count / 8 : 0);
    simulation.run(script, addresses, reserved);
    output(outputs, simulation.card.calls);
    output(outputs, simulation.failures);
    *output<Totals>(outputs, 1) = simulation.card.totals;
  };
  return guarded(outputs, work, requests, changes, owners, slab_hints, block_hints, earlier);
}

ALLOTRACE_EXPORT int allotrace_count_calls(const View<Call>* calls, Outputs* outputs) {
  const auto work = [&] {
    Totals totals;
    for (const Call& call : *calls) count(call, totals);
    *output<Totals>(outputs, 1) = totals;
  };
  return guarded(outputs, work, calls);
}

}  // namespace allotrace::models
