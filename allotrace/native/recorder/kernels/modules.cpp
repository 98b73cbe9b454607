#include "modules.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "recorder/os/modules.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace::kernels {
namespace {

constexpr Nanoseconds kLongestWait = 2 * kSecond, kLongestCapture = 10 * kSecond;

constexpr std::pair<Sanitizer_InstructionId, const char*> kPatchNames[] = {
    {SANITIZER_INSTRUCTION_GLOBAL_MEMORY_ACCESS, "allotrace_access"},
    {SANITIZER_INSTRUCTION_MEMCPY_ASYNC, "allotrace_async_load"},
    {SANITIZER_INSTRUCTION_BULK_COPY_GLOBAL_TO_SHARED, "allotrace_bulk_load"},
    {SANITIZER_INSTRUCTION_BULK_COPY_SHARED_TO_GLOBAL, "allotrace_bulk_store"},
    {SANITIZER_INSTRUCTION_BULK_REDUCTION_SHARED_TO_GLOBAL, "allotrace_bulk_reduction"}};

struct Registry {
  std::mutex mutex;  // the driver is never called under it
  std::unordered_map<CUmodule, std::shared_ptr<Module>> modules;
  std::map<std::pair<const void*, CUfunction>, std::shared_ptr<Kernel>> kernels;  // by context and handle
  std::set<CUcontext> have_patches;

  // Held while the driver is called, so the driver's callbacks only try to take it.
  std::recursive_mutex changes;
  std::atomic<int> under_way{0};
  std::atomic<bool> patches_on_load{false};
  Nanoseconds next_try = 0;

  std::recursive_mutex unloading;  // no capture begins while it is held
  std::atomic<int> captures{0};
  Nanoseconds awaited_until = 0;  // a capture that never ends must not hold up every unload
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

thread_local bool loads_own_module = false;
thread_local int own_captures = 0, own_unloads = 0;

bool add_patches(CUcontext context) {
  if (const std::lock_guard lock(registry().mutex); registry().have_patches.count(context)) return true;
  loads_own_module = true;
  const bool is_added = !sanitizer().sanitizerAddPatches(kPatches, context);
  loads_own_module = false;
  const std::lock_guard lock(registry().mutex);
  if (is_added) registry().have_patches.insert(context);
  return is_added;
}

void patch(Module& module) {
  const auto name = [&](const auto& each) {
    return !sanitizer().sanitizerPatchInstructions(each.first, module.handle, each.second);
  };
  module.is_patched = add_patches(module.context) &&
                      std::all_of(std::begin(kPatchNames), std::end(kPatchNames), name) &&
                      !sanitizer().sanitizerPatchModule(module.handle);
  if (!module.is_patched) module.stays_unpatched = true;
}

// The program's work may be waiting for this thread, so we do not wait for ever.
bool wait_until_idle() {
  const Driver& d = driver();
  CUcontext context;
  CUevent event;
  if (now() < registry().next_try || d.cuCtxGetCurrent(&context) || d.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)) {
    return false;
  }
  CUresult result = d.cuCtxRecordEvent(context, event);
  const Nanoseconds deadline = now() + kLongestWait;
  while (!result && (result = d.cuEventQuery(event)) == CUDA_ERROR_NOT_READY && now() < deadline) {
    result = CUDA_SUCCESS, sched_yield();
  }
  d.cuEventDestroy_v2(event);
  if (result) registry().next_try = now() + 10 * kLongestWait;
  return !result && !d.cuCtxSynchronize();
}

template <class Texts>
bool has_prefix(std::string_view text, const Texts& prefixes) {
  return std::any_of(std::begin(prefixes), std::end(prefixes), [&](auto each) { return text.rfind(each, 0) == 0; });
}

// Frameworks generate some kernels, and launch those as a program launches its own.
bool is_frameworks(Thread& thread, std::string_view name) {
  constexpr const char* kNames[] = {"cupy_",       "cupyx_",      "triton_poi_", "triton_red_", "triton_per_",
                                    "triton_tem_", "triton_for_", "_ZN3cub",     "_ZN6thrust"};
  constexpr const char* kCallers[] = {"libtorch", "libcudf", "libcuml",  "libcuvs",       "libcugraph",
                                      "xla_",     "libjax",  "libmagma", "libonnxruntime"};
  constexpr const char* kBetween[] = {"liballotrace", "libcuda.so", "libcudart"};
  if (has_prefix(name, kNames)) return true;
  const NativePath& frames = native_path(thread);
  for (size_t i = 0; i < frames.count; ++i) {
    const auto module = module_at(frames[i]);
    if (!module || module->whole.holds(reinterpret_cast<uintptr_t>(sanitizer().sanitizerSubscribe))) continue;
    if (!has_prefix(module->file_name(), kBetween)) return has_prefix(module->file_name(), kCallers);
  }
  return false;
}

}  // namespace

std::shared_ptr<Kernel> kernel_of(Thread& thread, CUfunction handle, bool is_vendors) {
  Registry& r = registry();
  const std::pair key(thread.context, handle);
  if (const std::lock_guard lock(r.mutex); r.kernels.count(key)) return r.kernels[key];
  auto kernel = std::make_shared<Kernel>();
  CUmodule module;
  const char* name;
  // A launch takes a CUfunction or a CUkernel.
  if (driver().cuFuncGetModule(&module, kernel->function = handle) &&
      (driver().cuKernelGetFunction(&kernel->function, reinterpret_cast<CUkernel>(handle)) ||
       driver().cuFuncGetModule(&module, kernel->function))) {
    return nullptr;
  }
  if (driver().cuFuncGetName(&name, kernel->function)) return nullptr;
  kernel->name = name;
  kernel->history.is_own = !is_vendors && !is_frameworks(thread, name);
  kernel->history.is_chosen = is_chosen(name);
  const std::lock_guard lock(r.mutex);
  const auto found = r.modules.find(module);
  if (found == r.modules.end()) return nullptr;
  kernel->module = found->second;
  if (kernel->history.is_chosen) kernel->module->is_chosen = true;
  return r.kernels[key] = kernel;
}

bool set_patched(Module& module, bool wanted) {
  if (module.is_patched == wanted) return true;
  if (!module.is_loaded || (wanted && module.stays_unpatched)) return false;
  const std::lock_guard lock(registry().changes);
  if (module.is_patched == wanted) return true;
  if (registry().under_way || !wait_until_idle()) return false;
  const Charged charged;
  if (wanted) {
    patch(module);
  } else {
    module.is_patched = sanitizer().sanitizerUnpatchModule(module.handle) != SANITIZER_SUCCESS;
  }
  return module.is_patched == wanted;
}

void patch_before_capture(CUcontext context) {
  std::set<std::shared_ptr<Module>> used;
  {
    const std::lock_guard lock(registry().mutex);
    for (const auto& [key, kernel] : registry().kernels) {
      if (key.first == context && kernel->history.is_chosen) used.insert(kernel->module);
    }
  }
  for (const auto& module : used) {
    if (can_prepare_capture()) set_patched(*module, true);
  }
}

void begin_launch() {
  const std::lock_guard lock(registry().changes);
  ++registry().under_way;
}

void end_launch() { --registry().under_way; }

void begin_capture() {
  begin_launch();
  const std::lock_guard lock(registry().unloading);
  ++registry().captures, ++own_captures;
  registry().awaited_until = now() + kLongestCapture;
}

void end_capture() {
  --registry().captures, own_captures -= own_captures > 0;
  end_launch();
}

void begin_unload() {
  Registry& r = registry();
  for (r.unloading.lock(); r.captures && !own_captures && now() < r.awaited_until; r.unloading.lock()) {
    r.unloading.unlock();
    usleep(100);
  }
  ++own_unloads;
}

void end_unload() {
  if (own_unloads) --own_unloads, registry().unloading.unlock();
}

void set_patching_on_load(bool on) { registry().patches_on_load = on; }

CUresult load_own_module(CUmodule* module, const void* image) {
  loads_own_module = true;
  const CUresult result = driver().cuModuleLoadData(module, image);
  loads_own_module = false;
  return result;
}

void module_loaded(const Sanitizer_ResourceModuleData& data) {
  if (loads_own_module) return;
  auto module = std::make_shared<Module>();
  module->handle = data.module, module->context = data.context;
  if (data.pCubin) module->lines = LineTable({data.pCubin, data.cubinSize});
  if (const std::unique_lock lock(registry().changes, std::try_to_lock); lock && registry().patches_on_load) {
    const RelaxedCapture relaxed;
    patch(*module);
  }
  const std::lock_guard lock(registry().mutex);
  registry().modules[data.module] = module;
}

void module_unloading(CUmodule handle) {
  Registry& r = registry();
  const std::lock_guard lock(r.mutex);
  const auto module = r.modules.extract(handle);
  if (!module) return;
  module.mapped()->is_loaded = false;
  for (auto it = r.kernels.begin(); it != r.kernels.end();) {
    it = it->second->module == module.mapped() ? r.kernels.erase(it) : std::next(it);
  }
}

void context_ending(CUcontext context) {
  const std::lock_guard lock(registry().mutex);
  registry().have_patches.erase(context);
}

}  // namespace allotrace::kernels
