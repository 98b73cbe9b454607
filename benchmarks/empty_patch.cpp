// The least that any tool on the Sanitizer API costs: it is called before the accesses that the recorder watches, and
// does nothing. With PATCHES this is the device's code, and otherwise the library that patches every module with it.
#include <sanitizer.h>

#include <cstdint>

#ifdef PATCHES

#define PATCH extern "C" __device__ __noinline__ SanitizerPatchResult

PATCH on_access(void*, uint64_t, void*, uint32_t, uint32_t, const void*) { return SANITIZER_PATCH_SUCCESS; }
PATCH on_async_load(void*, uint64_t, void*, uint32_t, uint32_t) { return SANITIZER_PATCH_SUCCESS; }

#else

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace {

void require(SanitizerResult result) {
  if (result) std::fprintf(stderr, "the Sanitizer API returned %d\n", result), std::abort();
}

void on_event(void* patches, Sanitizer_CallbackDomain domain, Sanitizer_CallbackId id, const void* data) {
  if (domain != SANITIZER_CB_DOMAIN_RESOURCE || id != SANITIZER_CBID_RESOURCE_MODULE_LOADED) return;
  const auto& loaded = *static_cast<const Sanitizer_ResourceModuleData*>(data);
  static thread_local bool is_patching = false;
  if (std::exchange(is_patching, true)) return;
  static CUcontext has_patches = nullptr;
  if (has_patches != loaded.context && !sanitizerAddPatches(patches, loaded.context)) has_patches = loaded.context;
  if (sanitizerPatchInstructions(SANITIZER_INSTRUCTION_GLOBAL_MEMORY_ACCESS, loaded.module, "on_access") ||
      sanitizerPatchInstructions(SANITIZER_INSTRUCTION_MEMCPY_ASYNC, loaded.module, "on_async_load") ||
      sanitizerPatchModule(loaded.module)) {
    std::fputs("a module could not be patched\n", stderr);
  }
  is_patching = false;
}

}  // namespace

extern "C" void subscribe(void* patches) {
  Sanitizer_SubscriberHandle handle;
  require(sanitizerSubscribe(&handle, on_event, patches));
  require(sanitizerEnableCallback(1, handle, SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_MODULE_LOADED));
  require(sanitizerEnableCallback(1, handle, SANITIZER_CB_DOMAIN_LAUNCH, SANITIZER_CBID_LAUNCH_BEGIN));
}

#endif
