#include "cupti.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <sstream>

#include "callbacks.hpp"
#include "unknown_calls.hpp"

namespace allotrace {
namespace {

constexpr int kMajors[] = {13, 12};
constexpr CUpti_CallbackId kMaxCallbacks = 2048;

// Getters that frameworks call many times a launch, and functions that return no error code.
constexpr std::string_view kIgnored[] = {"__cudaRegister",
                                         "__cudaUnregister",
                                         "__cudaPush",
                                         "__cudaPop",
                                         "__cudaGet",
                                         "__cudaInit",
                                         "cudaCreateChannelDesc",
                                         "cudaGetErrorName",
                                         "cudaGetErrorString",
                                         "cudaGetDevice_",
                                         "cudaStreamIsCapturing",
                                         "cudaStreamGetCaptureInfo",
                                         "cudaStreamGetId",
                                         "cuCtxGet",
                                         "cuDeviceGetAttribute",
                                         "cuDevicePrimaryCtxGetState",
                                         "cuFuncGet",
                                         "cuGetError",
                                         "cuGetExportTable",
                                         "cuGetProcAddress",
                                         "cuKernelGet",
                                         "cuOccupancy",
                                         "cuPointerGetAttribute",
                                         "cuStreamGet",
                                         "cuStreamIsCapturing"};

struct Cupti {
  decltype(&cuptiSubscribe) subscribe = nullptr;
  decltype(&cuptiUnsubscribe) unsubscribe = nullptr;
  decltype(&cuptiEnableCallback) enable = nullptr;
  decltype(&cuptiGetCallbackName) name_of = nullptr;

  void* library = nullptr;
  std::string paths;
  Decoders decoders;
  std::unique_ptr<Api> apis[2][kMaxCallbacks];  // the driver's, then the runtime's
  std::atomic<CUpti_SubscriberHandle> subscriber{nullptr};
  std::atomic<bool> watches_last_error{false}, claimed{false};
};

Cupti& cupti() {
  static Cupti* const instance = new Cupti;
  return *instance;
}

CUpti_CallbackDomain domain_of(bool is_runtime) {
  return is_runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API;
}

bool erase(std::string& text, std::string_view part) {
  const size_t at = text.find(part);
  if (at != text.npos) text.erase(at, part.size());
  return at != text.npos;
}

const Decoder* decoder_named(std::string name, bool per_thread) {
  const Decoders& decoders = cupti().decoders;
  // The runtime's per-thread forms came in 7.0, and carry that version where their twins have an older one.
  if (per_thread && !decoders.count(name) && erase(name, "_v7000")) name += "_v3020";
  const auto found = decoders.find(name);
  return found == decoders.end() ? nullptr : &found->second;
}

// Callbacks are matched by name, so one build serves every CUPTI.
std::unique_ptr<Api> describe(std::string name, bool is_runtime, CUpti_CallbackId id) {
  for (std::string_view prefix : kIgnored) {
    if (name.rfind(prefix, 0) == 0) return nullptr;
  }
  auto api = std::make_unique<Api>();
  api->is_runtime = is_runtime;
  api->per_thread = erase(name, "_ptsz") || erase(name, "_ptds");
  api->decoder = decoder_named(name, api->per_thread);
  if (!api->decoder && !is_runtime) api->decoder = decoder_for_unknown(name, id);
  const size_t start = name.find_first_not_of('_');
  api->text = start == name.npos ? name : name.substr(start, name.rfind("_v") - start);
  api->name.text = api->text.c_str();
  api->collects_error = api->text == "cudaGetLastError" || api->text == "cudaPeekAtLastError";
  return api;
}

void* if_loaded(const char* library, int major) {
  return dlopen((library + std::to_string(major)).c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

// Those that the driver can run. That of the program's own runtime comes first, and otherwise the newest.
std::vector<int> usable_majors() {
  int version = 0;
  if (!find_driver() || driver().cuDriverGetVersion(&version)) version = INT_MAX;
  std::vector<int> majors;
  std::copy_if(std::begin(kMajors), std::end(kMajors), std::back_inserter(majors),
               [&](int major) { return major <= version / 1000; });
  std::stable_partition(majors.begin(), majors.end(), [](int major) { return if_loaded("libcudart.so.", major); });
  return majors;
}

// A path whose name does not end in a major version is one that the user gave, and serves for any.
bool serves(const std::string& path, int major) {
  const auto is = [&](int some) { return path.find("libcupti.so." + std::to_string(some)) != path.npos; };
  return is(major) || (!path.empty() && std::none_of(std::begin(kMajors), std::end(kMajors), is));
}

void* open_library() {
  const std::vector<int> majors = usable_majors();
  // PyTorch pins its own copy, and two in one process would fight over the driver.
  for (int major : majors) {
    if (void* loaded = if_loaded("libcupti.so.", major)) return loaded;
  }
  for (int major : majors) {
    std::istringstream paths(cupti().paths + ":libcupti.so." + std::to_string(major));
    for (std::string path; std::getline(paths, path, ':');) {
      if (void* library = serves(path, major) ? dlopen(path.c_str(), RTLD_LAZY) : nullptr) return library;
    }
  }
  return nullptr;
}

bool load() {
  Cupti& c = cupti();
  if (c.subscribe) return true;
  void* library = c.library = open_library();
  if (!library) return false;
  const auto find = [&](auto& function, const char* name) {
    return function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
  };
  if (!find(c.unsubscribe, "cuptiUnsubscribe") || !find(c.enable, "cuptiEnableCallback") ||
      !find(c.name_of, "cuptiGetCallbackName") || !find(c.subscribe, "cuptiSubscribe")) {
    return false;
  }
  decltype(&cuptiGetVersion) get_version;
  if (uint32_t version; find(get_version, "cuptiGetVersion") && get_version(&version) == CUPTI_SUCCESS) {
    Recorder::get().note("version.cupti", std::to_string(version), true);
  }
  for (auto add :
       {add_memory_decoders, add_copy_decoders, add_stream_decoders, add_graph_decoders, add_runtime_decoders}) {
    add(c.decoders);
  }
  for (bool is_runtime : {false, true}) {
    for (CUpti_CallbackId id = 1; id < kMaxCallbacks; ++id) {
      const char* name = nullptr;
      if (c.name_of(domain_of(is_runtime), id, &name) != CUPTI_SUCCESS || !name) continue;
      c.apis[is_runtime][id] = describe(name, is_runtime, id);
    }
  }
  return true;
}

void CUPTIAPI callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  hook([&](Thread& thread) {
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
      return announce_stream(static_cast<const CUpti_ResourceData*>(data)->resourceHandle.stream);
    }
    Api* api = id < kMaxCallbacks ? cupti().apis[domain == CUPTI_CB_DOMAIN_RUNTIME_API][id].get() : nullptr;
    const auto& call = *static_cast<const CUpti_CallbackData*>(data);
    if (api) (call.callbackSite == CUPTI_API_ENTER ? on_enter : on_exit)(thread, *api, call);
  });
}

void enable(CUpti_SubscriberHandle subscriber, bool collectors) {
  for (bool is_runtime : {false, true}) {
    for (CUpti_CallbackId id = 1; id < kMaxCallbacks; ++id) {
      const Api* api = cupti().apis[is_runtime][id].get();
      if (api && api->collects_error == collectors) cupti().enable(1, subscriber, domain_of(is_runtime), id);
    }
  }
}

}  // namespace

void set_cupti_paths(const std::string& paths) { cupti().paths = paths; }

void* cupti_function(const char* name) { return cupti().library ? dlsym(cupti().library, name) : nullptr; }

bool is_subscribed() { return cupti().subscriber.load(std::memory_order_relaxed); }

void subscribe() {
  Cupti& c = cupti();
  if (c.claimed.exchange(true)) return;
  Recorder& recorder = Recorder::get();
  const char* const consequence = " Recording the pools alone, so races cannot be checked.";
  if (!load()) {
    const std::vector<int> majors = usable_majors();
    if (majors.empty()) return recorder.notice(std::string("the driver is older than CUDA 12.") + consequence);
    const std::string major = std::to_string(majors[0]);
    return recorder.notice("cannot load libcupti.so." + major + "; install allotrace's cu" + major + " extra." +
                           consequence);
  }
  CUpti_SubscriberHandle subscriber;
  if (const CUptiResult result = c.subscribe(&subscriber, callback, nullptr); result != CUPTI_SUCCESS) {
    const bool taken = result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return recorder.notice((taken ? "another profiler is attached to CUPTI."
                                  : "CUPTI refused to start (error " + std::to_string(result) + ").") +
                           consequence);
  }
  c.subscriber = subscriber;
  c.watches_last_error = false;
  recorder.note("ordered", "1");
  if (find_driver() && !driver().cuFuncGetParamInfo.address) {
    recorder.notice("a driver older than CUDA 12.4 does not describe kernels' arguments, so only copies are checked.");
  }
  enable(subscriber, false);
  c.enable(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_STREAM_CREATED);
}

void unsubscribe() {
  if (const auto subscriber = cupti().subscriber.exchange(nullptr)) cupti().unsubscribe(subscriber);
  cupti().claimed = false;
}

void watch_last_error() {
  const auto subscriber = cupti().subscriber.load();
  if (subscriber && !cupti().watches_last_error.exchange(true)) enable(subscriber, true);
}

}  // namespace allotrace
