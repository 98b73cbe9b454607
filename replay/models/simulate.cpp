// Runs one device's requests through a chain of models. replay/models/backend.py mirrors these tables.
#include "engine/columns.hpp"
#include "resource.hpp"

namespace allotrace::models {
namespace {

enum class Name : uint64_t { Cuda, Managed, Async, Pool, Arena, Binning, Fixed, Prefetch, CuPy, Torch };
enum class Kind : uint8_t { Allocate, Release, Trim, Hold, Drop };

#pragma pack(push, 1)
struct Request {
  Row row;
  Kind kind;
  bool may_fail;
  Stream stream;
  int32_t partner;
  uint64_t size;
};

struct Failure {
  int32_t request;
  Reason reason;
  int64_t free_bytes;
};
#pragma pack(pop)

struct Level {
  Name name;
  uint64_t options[3];
};

struct Setting {
  uint64_t capacity;
  int64_t default_stream, logs;
};

struct Totals {
  uint64_t peak_reserved, peak_used;
};

Owned make(Card& card, const Level& level, Resource* upstream) {
  const auto [first, second, third] = level.options;
  switch (level.name) {
    case Name::Cuda:
      return make_cuda(card, Memory::Device);
    case Name::Managed:
      return make_cuda(card, Memory::Managed);
    case Name::Async:
      return make_async(card, first);
    case Name::Pool:
      return make_pool(card, *upstream, first, second);
    case Name::Arena:
      return make_arena(card, *upstream, first);
    case Name::Binning:
      return make_binning(card, *upstream, first, second);
    case Name::Fixed:
      return make_fixed(card, *upstream, first, second);
    case Name::Prefetch:
      return make_prefetch(card, *upstream);
    case Name::CuPy:
      return make_cupy(card, *upstream, first);
    case Name::Torch:
      return third ? make_expandable_torch(card, first) : make_torch(card, *upstream, first, second);
  }
  throw std::exception();
}

class Simulation {
 public:
  Simulation(const Setting& setting, const View<Request>& requests, uint64_t* addresses)
      : card(setting.capacity, {int32_t(setting.default_stream), int32_t(setting.default_stream)}, setting.logs),
        requests_(requests),
        addresses_(addresses) {}

  Card card;
  std::vector<Failure> failures;

  // `levels` come base first.
  void run(const View<Level>& levels, const View<uint64_t>& hints, const View<uint64_t>& block_hints) {
    if (hints.count) card.slab_hint = hints[hints.count - 1];
    const bool is_built = attempt([&] {
      for (const Level& level : levels)
        chain_.push_back(make(card, level, chain_.empty() ? nullptr : chain_.back().get()));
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
    switch (request.kind) {
      case Kind::Allocate:
        addresses_[card.request] = resource.allocate(request.size, request.stream);
        return;
      case Kind::Release:
        if (earlier) resource.deallocate(earlier, request.size, request.stream);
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
                                        Allocate allocate) {
  return guarded([&] {
    uint64_t* addresses = output<uint64_t>(allocate, requests->count);
    std::fill_n(addresses, requests->count, 0);
    Simulation simulation((*setting)[0], *requests, addresses);
    simulation.card.stream_order.assign(stream_order->begin(), stream_order->end());
    simulation.run(*levels, *hints, *block_hints);
    output(allocate, simulation.card.calls);
    output(allocate, simulation.failures);
    *output<Totals>(allocate, 1) = {simulation.card.peak_reserved, simulation.card.peak_used};
  });
}

}  // namespace allotrace::models
