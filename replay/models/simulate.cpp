// Runs one device's requests through a chain of models.
#include "engine/tables.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

class Simulation {
 public:
  Simulation(const Setting& setting, const View<Request>& requests, uint64_t* addresses)
      : card(setting.capacity, {setting.default_stream, setting.default_stream}, setting.logs),
        requests_(requests),
        addresses_(addresses) {}

  Card card;
  std::vector<Failure> failures;

  // `levels` come base first.
  void run(const View<Level>& levels, const View<uint64_t>& hints, const View<uint64_t>& block_hints) {
    if (hints.count) card.slab_hint = hints[hints.count - 1];
    const bool is_built = attempt([&] {
      for (const Level& level : levels)
        chain_.push_back(
            Model::all().at(level.name)(card, chain_.empty() ? nullptr : chain_.back().get(), level.options));
    });
    if (!is_built) return;
    card.log(Op::DeviceSync);  // a first slab from CUDA's own pool is then good on every stream
    for (card.request = 0; card.request < requests_.count; ++card.request) {
      const Request& request = requests_[card.request];
      card.slab_hint = card.request < hints.count ? hints[card.request] : 0;
      card.block_hint = card.request < block_hints.count ? block_hints[card.request] : 0;
      if (!attempt([&] { serve(request); }) && !request.may_fail) return;
    }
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

  void serve(const Request& request) {
    Resource& resource = *chain_.back();
    const uint64_t earlier = request.partner == kNone ? 0 : addresses_[request.partner];
    const Stream stream{request.stream, request.handle};
    switch (request.kind) {
      case Kind::Allocate:
        addresses_[card.request] = resource.allocate(request.size, stream);
        return;
      case Kind::Release:
        if (earlier) resource.deallocate(earlier, request.size, stream);
        return;
      case Kind::Trim:
        return resource.trim();
      case Kind::Hold:
        if (!card.has_room(request.size)) throw Exhausted{Reason::CardFull};
        card.take(request.size);
        addresses_[card.request] = 1;  // it keeps the address it had
        return;
      case Kind::Drop:
        if (earlier) card.give_back(request.size);
        return;
    }
  }

  const View<Request>& requests_;
  uint64_t* addresses_;
  std::vector<Owned> chain_;
};

}  // namespace

ALLOTRACE_EXPORT int allotrace_simulate(const View<Setting>* setting, const View<Level>* levels,
                                        const View<Request>* requests, const View<uint64_t>* hints,
                                        const View<uint64_t>* block_hints, const View<int32_t>* stream_order,
                                        Outputs* outputs) {
  const auto work = [&] {
    uint64_t* addresses = output<uint64_t>(outputs, requests->count);
    std::fill_n(addresses, requests->count, 0);
    Simulation simulation((*setting)[0], *requests, addresses);
    simulation.card.stream_order.assign(stream_order->begin(), stream_order->end());
    simulation.run(*levels, *hints, *block_hints);
    output(outputs, simulation.card.calls);
    output(outputs, simulation.failures);
    *output<Totals>(outputs, 1) = {simulation.card.peak_reserved, simulation.card.peak_used};
  };
  return guarded(outputs, work, setting, levels, requests, hints, block_hints, stream_order);
}

}  // namespace allotrace::models
