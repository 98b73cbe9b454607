#include "cupti.hpp"

#include <cupti.h>
#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <sstream>

#include "handles.hpp"
#include "subscription.hpp"

namespace allotrace {
namespace {

using subscription::kRecorder;

constexpr int kMajors[] = {13, 12};

struct Cupti {
  decltype(&cuptiGetCallbackName) name_of = nullptr;

  void* library = nullptr;
  std::string paths;
  std::atomic<bool> claimed{false};
};

Cupti& cupti() {
  static Cupti* const instance = new Cupti;
  return *instance;
}

CUpti_CallbackDomain domain_of(bool is_runtime) {
  return is_runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API;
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

ALLOTRACE_HOT void CUPTIAPI callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  hook([&](Thread& thread) {
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
      return announce_stream(static_cast<const CUpti_ResourceData*>(data)->resourceHandle.stream);
    }
    on_call(thread, domain == CUPTI_CB_DOMAIN_RUNTIME_API, id, *static_cast<const CUpti_CallbackData*>(data));
  });
}

void enable(bool is_runtime, CUpti_CallbackId id) { subscription::enable(kRecorder, true, domain_of(is_runtime), id); }

}  // namespace

void set_cupti_paths(const std::string& paths) { cupti().paths = paths; }

void* cupti_function(const char* name) { return cupti().library ? dlsym(cupti().library, name) : nullptr; }

bool load_cupti() {
  Cupti& c = cupti();
  if (c.name_of) return true;
  void* library = c.library = open_library();
  if (!library) return false;
  const auto find = [&](auto& function, const char* name) {
    return function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
  };
  if (!subscription::use_library(library) || !find(c.name_of, "cuptiGetCallbackName")) return false;
  decltype(&cuptiGetVersion) get_version;
  if (uint32_t version; find(get_version, "cuptiGetVersion") && get_version(&version) == CUPTI_SUCCESS) {
    Recorder::get().note("version.cupti", std::to_string(version), true);
  }
  describe_apis([](bool is_runtime, CUpti_CallbackId id) {
    const char* name = nullptr;
    return cupti().name_of(domain_of(is_runtime), id, &name) == CUPTI_SUCCESS ? name : nullptr;
  });
  return true;
}

void subscribe() {
  Cupti& c = cupti();
  if (c.claimed.exchange(true)) return;
  Recorder& recorder = Recorder::get();
  const char* const consequence = " Recording the pools alone, so races cannot be checked.";
  if (!load_cupti()) {
    const std::vector<int> majors = usable_majors();
    if (majors.empty()) return recorder.notice(std::string("the driver is older than CUDA 12.") + consequence);
    const std::string major = std::to_string(majors[0]);
    return recorder.notice("cannot load libcupti.so." + major + "; install allotrace's cu" + major + " extra." +
                           consequence);
  }
  if (const CUptiResult result = subscription::join(kRecorder, callback, nullptr); result != CUPTI_SUCCESS) {
    const bool taken = result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return recorder.notice((taken ? "another profiler is attached to CUPTI."
                                  : "CUPTI refused to start (error " + std::to_string(result) + ").") +
                           consequence);
  }
  start_listening(enable);
  subscription::enable(kRecorder, true, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_STREAM_CREATED);
}

void unsubscribe() {
  stop_listening();
  subscription::leave(kRecorder);
  cupti().claimed = false;
}

}  // namespace allotrace
