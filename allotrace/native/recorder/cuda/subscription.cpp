#include "subscription.hpp"

#include <dlfcn.h>

#include <atomic>
#include <mutex>

#include "recorder/inlining.hpp"

namespace allotrace::subscription {
namespace {

constexpr unsigned kMaxDomains = 16;

struct Listener {
  std::atomic<CUpti_CallbackFunc> callback;
  std::atomic<void*> argument;

  void operator()(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) const {
    callback.load()(argument, domain, id, data);
  }
};

std::atomic<decltype(&cuptiSubscribe)> subscribe;
decltype(&cuptiUnsubscribe) unsubscribe;
decltype(&cuptiEnableCallback) enable_callback;

std::mutex joining;
std::atomic<CUpti_SubscriberHandle> subscriber;
std::atomic<uint8_t> joined;
Listener recorder, guest;
std::atomic<uint8_t> wanted_by[kMaxDomains][kMaxCallbacks];

bool is_in_table(unsigned domain, CUpti_CallbackId id) { return domain < kMaxDomains && id < kMaxCallbacks; }

ALLOTRACE_APART void share(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  const uint8_t clients = is_in_table(domain, id) ? wanted_by[domain][id].load() : 0;
  if (clients & kRecorder) recorder(domain, id, data);
  if (clients & kGuest) guest(domain, id, data);
}

// Until a guest has joined, every callback is one that the recorder enabled. A guest that leaves keeps its listener.
ALLOTRACE_HOT void CUPTIAPI dispatch(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  guest.callback.load() ? share(domain, id, data) : recorder(domain, id, data);
}

}  // namespace

bool use_library(void* library) {
  unsubscribe = reinterpret_cast<decltype(unsubscribe)>(dlsym(library, "cuptiUnsubscribe"));
  enable_callback = reinterpret_cast<decltype(enable_callback)>(dlsym(library, "cuptiEnableCallback"));
  if (!unsubscribe || !enable_callback) return false;
  return subscribe = reinterpret_cast<decltype(&cuptiSubscribe)>(dlsym(library, "cuptiSubscribe"));
}

bool uses(decltype(&cuptiSubscribe) function) { return function && function == subscribe; }

CUptiResult join(Client client, CUpti_CallbackFunc callback, void* argument) {
  const std::lock_guard lock(joining);
  if (has(client)) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  if (!joined) {
    CUpti_SubscriberHandle made;
    if (const CUptiResult result = subscribe.load()(&made, dispatch, nullptr)) return result;
    subscriber = made;
  }
  Listener& listener = client == kRecorder ? recorder : guest;
  listener.callback = callback, listener.argument = argument;
  joined |= client;
  return CUPTI_SUCCESS;
}

void leave(Client client) {
  const std::lock_guard lock(joining);
  if (!has(client)) return;
  for (unsigned domain = 0; domain < kMaxDomains; ++domain) {
    for (CUpti_CallbackId id = 0; id < kMaxCallbacks; ++id) {
      if (wanted_by[domain][id] & client) enable(client, false, CUpti_CallbackDomain(domain), id);
    }
  }
  if (!(joined &= ~client)) unsubscribe(subscriber.exchange(nullptr));
}

bool has(Client client) { return joined.load(std::memory_order_relaxed) & client; }

CUpti_SubscriberHandle handle() { return subscriber; }

// With no lock, since clients call this inside callbacks. If the other changes its mind meanwhile, CUPTI is told again.
CUptiResult enable(Client client, bool is_wanted, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (!is_in_table(domain, id) || !has(client)) return CUPTI_ERROR_INVALID_PARAMETER;
  std::atomic<uint8_t>& clients = wanted_by[domain][id];
  uint8_t told = is_wanted ? clients |= client : clients &= ~client;
  CUptiResult result = enable_callback(told != 0, subscriber, domain, id);
  while (told != clients) result = enable_callback((told = clients) != 0, subscriber, domain, id);
  return result;
}

}  // namespace allotrace::subscription
