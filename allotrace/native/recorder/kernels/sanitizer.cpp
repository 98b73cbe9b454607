#include "sanitizer.hpp"

#include <dlfcn.h>
#include <sanitizer_driver_cbid.h>

#include <map>

#include "modules.hpp"
#include "recorder/cuda/apis.hpp"
#include "recorder/cuda/call.hpp"
#include "recorder/cuda/handles.hpp"

namespace allotrace::kernels {

alignas(16) const unsigned char kPatches[] = {
#include "patches.fatbin.inc"
};
alignas(16) const unsigned char kHelpers[] = {
#include "helpers.fatbin.inc"
};

namespace {

Sanitizer functions;
std::atomic<Sanitizer_SubscriberHandle> subscriber{nullptr};

struct DriversMemory {
  std::mutex mutex;
  std::map<uint64_t, uint64_t> starts;  // by end
};

DriversMemory& drivers_memory() {
  static auto* const instance = new DriversMemory;
  return *instance;
}

// What is allocated during a call of the program's that has an allocation's event is the program's.
void on_memory(const Sanitizer_ResourceMemoryData& memory, bool is_allocated) {
  const Thread& thread = Thread::get();
  const OpenCall* call = thread.depth ? &thread.calls[thread.depth - 1] : nullptr;
  const bool is_programs = call && call->count && call->events[0].op == Op::Alloc && !call->api->is_runtime;
  const std::lock_guard lock(drivers_memory().mutex);
  if (!is_allocated) {
    drivers_memory().starts.erase(memory.address + memory.size);
  } else if (!is_programs) {
    drivers_memory().starts[memory.address + memory.size] = memory.address;
  }
}

void on_resource(Sanitizer_CallbackId id, const void* data) {
  switch (id) {
    case SANITIZER_CBID_RESOURCE_STREAM_CREATED:
      // The stream is the second field in 13.0, and the third since. The other is never a stream's handle.
      return hook([&](Thread&) {
        for (const int field : {1, 2}) {
          if (const void* handle = static_cast<const void* const*>(data)[field]) announce_stream(handle);
        }
      });
    case SANITIZER_CBID_RESOURCE_MODULE_LOADED:
      return module_loaded(*static_cast<const Sanitizer_ResourceModuleData*>(data));
    case SANITIZER_CBID_RESOURCE_MODULE_UNLOAD_STARTING:
      return module_unloading(static_cast<const Sanitizer_ResourceModuleData*>(data)->module);
    case SANITIZER_CBID_RESOURCE_CONTEXT_DESTROY_STARTING:
      return context_ending(static_cast<const Sanitizer_ResourceContextData*>(data)->context);
    default:
      on_memory(*static_cast<const Sanitizer_ResourceMemoryData*>(data),
                id == SANITIZER_CBID_RESOURCE_DEVICE_MEMORY_ALLOC || id == SANITIZER_CBID_RESOURCE_HOST_MEMORY_ALLOC);
  }
}

// What a launch was given can outlast it, so one that is not watched is given null.
void on_launch(const Sanitizer_LaunchData& launch, CUgraphNode node) {
  functions.sanitizerSetLaunchCallbackData(launch.hLaunch, launch.function, launch.hStream, data_for(launch, node));
}

// Its `symbolName` is left out: for cuLaunchKernelEx that is no kernel's name.
void on_api(bool is_runtime, Sanitizer_CallbackId id, const Sanitizer_CallbackData& call) {
  CUpti_CallbackData data{};
  data.callbackSite = call.callbackSite == SANITIZER_API_ENTER ? CUPTI_API_ENTER : CUPTI_API_EXIT;
  data.functionParams = call.functionParams;
  data.functionReturnValue = const_cast<void*>(call.functionReturnValue);
  data.context = call.context;
  if (!is_runtime &&
      (id == SANITIZER_CBID_DRIVER_API_cuModuleUnload || id == SANITIZER_CBID_DRIVER_API_cuLibraryUnload)) {
    call.callbackSite == SANITIZER_API_ENTER ? begin_unload() : end_unload();
  }
  hook([&](Thread& thread) { on_call(thread, is_runtime, id, data); });
}

// Modules are followed between recordings too, and during our own calls, so those callbacks are no hooks.
void SANITIZERAPI callback(void*, Sanitizer_CallbackDomain domain, Sanitizer_CallbackId id, const void* data) {
  if (domain == SANITIZER_CB_DOMAIN_DRIVER_API || domain == SANITIZER_CB_DOMAIN_RUNTIME_API) {
    return on_api(domain == SANITIZER_CB_DOMAIN_RUNTIME_API, id, *static_cast<const Sanitizer_CallbackData*>(data));
  }
  const int saved_errno = errno;
  try {
    if (domain == SANITIZER_CB_DOMAIN_RESOURCE) {
      on_resource(id, data);
    } else if (domain == SANITIZER_CB_DOMAIN_LAUNCH) {
      on_launch(*static_cast<const Sanitizer_LaunchData*>(data), nullptr);
    } else if (const auto& node = *static_cast<const Sanitizer_GraphNodeLaunchData*>(data);
               node.nodeType == CU_GRAPH_NODE_TYPE_KERNEL) {
      on_launch(node.launchData, node.node);
    }
  } catch (const std::exception& error) {
    abandon(error.what());
  }
  errno = saved_errno;
}

}  // namespace

const Sanitizer& sanitizer() { return functions; }

bool has_sanitizer() { return subscriber; }

std::string subscribe_to_sanitizer(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY);
  if (!library) return dlerror();
#define F(name) \
  if (!(functions.name = reinterpret_cast<decltype(&::name)>(dlsym(library, #name)))) return path + " lacks " #name;
  ALLOTRACE_SANITIZER_FUNCTIONS(F)
#undef F
  Sanitizer_SubscriberHandle handle;
  if (const SanitizerResult result = functions.sanitizerSubscribe(&handle, callback, nullptr)) {
    return "the Sanitizer API refused to start (error " + std::to_string(result) + ")";
  }
  subscriber = handle;
  for (const Sanitizer_CallbackId id :
       {SANITIZER_CBID_RESOURCE_STREAM_CREATED, SANITIZER_CBID_RESOURCE_MODULE_LOADED,
        SANITIZER_CBID_RESOURCE_MODULE_UNLOAD_STARTING, SANITIZER_CBID_RESOURCE_CONTEXT_DESTROY_STARTING,
        SANITIZER_CBID_RESOURCE_DEVICE_MEMORY_ALLOC, SANITIZER_CBID_RESOURCE_DEVICE_MEMORY_FREE,
        SANITIZER_CBID_RESOURCE_HOST_MEMORY_ALLOC, SANITIZER_CBID_RESOURCE_HOST_MEMORY_FREE}) {
    functions.sanitizerEnableCallback(1, handle, SANITIZER_CB_DOMAIN_RESOURCE, id);
  }
  functions.sanitizerEnableCallback(1, handle, SANITIZER_CB_DOMAIN_LAUNCH, SANITIZER_CBID_LAUNCH_BEGIN);
  functions.sanitizerEnableCallback(1, handle, SANITIZER_CB_DOMAIN_GRAPHS, SANITIZER_CBID_GRAPHS_NODE_LAUNCH_BEGIN);
  return "";
}

void listen_to_calls() {
  start_listening([](bool is_runtime, CUpti_CallbackId id) {
    const auto domain = is_runtime ? SANITIZER_CB_DOMAIN_RUNTIME_API : SANITIZER_CB_DOMAIN_DRIVER_API;
    functions.sanitizerEnableCallback(1, subscriber, domain, id);
  });
}

bool is_drivers_memory(uint64_t address) {
  const std::lock_guard lock(drivers_memory().mutex);
  const auto found = drivers_memory().starts.upper_bound(address);
  return found != drivers_memory().starts.end() && found->second <= address;
}

}  // namespace allotrace::kernels
