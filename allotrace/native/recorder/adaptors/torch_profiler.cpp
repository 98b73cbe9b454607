// Lets torch.profiler run beside a recording.
//
// It takes its measurements through CUPTI's activity API, which a subscriber does not hinder, but it gives up on the
// GPU if it cannot subscribe too. So its calls are redirected, and it becomes a guest of our subscription.
#include <cupti.h>
#include <dlfcn.h>

#include "recorder/cuda/subscription.hpp"
#include "recorder/deep/deep.hpp"
#include "recorder/os/modules.hpp"
#include "recorder/recorder.hpp"

namespace allotrace {
namespace {

using subscription::kGuest;

struct {
  decltype(&cuptiSubscribe) subscribe;
  decltype(&cuptiUnsubscribe) unsubscribe;
  decltype(&cuptiEnableCallback) enable_callback;
  decltype(&cuptiEnableDomain) enable_domain;
  decltype(&cuptiFinalize) finalize;
} real;

bool is_guest(CUpti_SubscriberHandle handle) { return subscription::has(kGuest) && handle == subscription::handle(); }

// A deep recording uses the activity API itself, and that has one set of buffers.
CUptiResult subscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* argument) {
  if (!subscription::uses(real.subscribe) || deep::is_enabled()) return real.subscribe(handle, callback, argument);
  const CUptiResult result = subscription::join(kGuest, callback, argument);
  if (result == CUPTI_SUCCESS) *handle = subscription::handle();
  return result;
}

CUptiResult unsubscribe(CUpti_SubscriberHandle handle) {
  if (!is_guest(handle)) return real.unsubscribe(handle);
  subscription::leave(kGuest);
  return CUPTI_SUCCESS;
}

CUptiResult enable_callback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain,
                            CUpti_CallbackId id) {
  return is_guest(handle) ? subscription::enable(kGuest, on, domain, id) : real.enable_callback(on, handle, domain, id);
}

CUptiResult enable_domain(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
  if (!is_guest(handle)) return real.enable_domain(on, handle, domain);
  bool has_any = false;
  for (CUpti_CallbackId id = 1; id < subscription::kMaxCallbacks; ++id) {
    has_any |= subscription::enable(kGuest, on, domain, id) == CUPTI_SUCCESS;
  }
  return has_any ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

// It would end our callbacks too, with nothing in the trace to say so.
CUptiResult finalize() {
  if (!subscription::uses(real.subscribe)) return real.finalize();
  subscription::leave(kGuest);
  return subscription::has(subscription::kRecorder) ? CUPTI_SUCCESS : real.finalize();
}

}  // namespace

// `name` is the loaded library that holds the profiler.
ALLOTRACE_EXPORT void allotrace_share_cupti(const char* name) {
  for (const Module& module : loaded_modules()) {
    void* const library = module.file_name() == name && !real.subscribe ? module.pin() : nullptr;
    if (!library) continue;
    const auto redirect = [&](const char* symbol, auto& original, auto replacement) {
      original = reinterpret_cast<decltype(replacement)>(dlsym(library, symbol));
      bool is_done = true;
      for (uintptr_t* slot : original ? import_slots(module, symbol) : std::vector<uintptr_t*>()) {
        is_done &= patch(module, slot, reinterpret_cast<uintptr_t>(replacement));
      }
      return is_done;
    };
    // It is let in only once it can do nothing to our subscription.
    if (redirect("cuptiUnsubscribe", real.unsubscribe, unsubscribe) &&
        redirect("cuptiEnableCallback", real.enable_callback, enable_callback) &&
        redirect("cuptiEnableDomain", real.enable_domain, enable_domain) &&
        redirect("cuptiFinalize", real.finalize, finalize)) {
      redirect("cuptiSubscribe", real.subscribe, subscribe);
    }
  }
}

}  // namespace allotrace
