// The least that any tool on the Sanitizer API costs: it is called before the accesses that the recorder watches, and
// does nothing. With PATCHES this is the device's code, and otherwise the library that patches every module with it.
#include <sanitizer.h>

#ifdef PATCHES

extern "C" __device__ __noinline__ SanitizerPatchResult nothing() { return SANITIZER_PATCH_SUCCESS; }

#else

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace {

void require(SanitizerResult result) {
  if (result) std::fprintf(stderr, "the Sanitizer API returned %d\n", result), std::abort();
}

void on_module(void* patches, Sanitizer_CallbackDomain, Sanitizer_CallbackId, const void* data) {
  const auto& loaded = *static_cast<const Sanitizer_ResourceModuleData*>(data);
  static thread_local bool is_patching = false;
  if (std::exchange(is_patching, true)) return;
  static const SanitizerResult added = sanitizerAddPatchesFromFile(static_cast<const char*>(patches), loaded.context);
  require(added);
  for (const auto instruction : {SANITIZER_INSTRUCTION_GLOBAL_MEMORY_ACCESS, SANITIZER_INSTRUCTION_MEMCPY_ASYNC}) {
    require(sanitizerPatchInstructions(instruction, loaded.module, "nothing"));
  }
  require(sanitizerPatchModule(loaded.module));
  is_patching = false;
}

}  // namespace

extern "C" void subscribe(char* patches) {
  Sanitizer_SubscriberHandle handle;
  require(sanitizerSubscribe(&handle, on_module, patches));
  require(sanitizerEnableCallback(1, handle, SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_MODULE_LOADED));
}

#endif
