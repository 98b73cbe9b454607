// Tries the Sanitizer API, in a process of its own: where a machine refuses it, every later CUDA call fails.
#include <dlfcn.h>

#include <cstdio>

#include "modules.hpp"

namespace allotrace::kernels {
namespace {

std::string refusal(const std::string& library) {
  if (!dlopen("libcuda.so.1", RTLD_LAZY) || !find_driver()) return "there is no CUDA driver";
  const Driver& d = driver();
  if (int version; d.cuDriverGetVersion(&version) || version < 13000) return "that needs a driver for CUDA 13";
  if (const std::string why = subscribe_to_sanitizer(library); !why.empty()) return why;
  set_patching_on_load(true);
  CUcontext context;
  CUdeviceptr memory;
  CUmodule module;
  CUfunction function;
  CUresult result = d.cuInit(0);
  if (result) return "CUDA did not start (error " + std::to_string(result) + ")";
  if ((result = d.cuDevicePrimaryCtxRetain(&context, 0)) || (result = d.cuCtxSetCurrent(context)) ||
      (result = d.cuMemAlloc_v2(&memory, 1 << 20)) || (result = d.cuModuleLoadData(&module, kHelpers)) ||
      (result = d.cuModuleGetFunction(&function, module, "before_launch")) || (result = d.cuCtxSynchronize())) {
    return "this machine refuses the Sanitizer API (CUDA error " + std::to_string(result) + ")";
  }
  track_current_context(Thread::get());
  const auto kernel = kernel_of(Thread::get(), function, true);
  return kernel && kernel->module->is_patched ? "" : "the Sanitizer API cannot patch code on this device";
}

}  // namespace

// Copies why kernels cannot be watched, which is empty if they can.
ALLOTRACE_EXPORT void allotrace_try_kernels(const char* library, char* why, int size) {
  std::snprintf(why, size, "%s", refusal(library).c_str());
}

}  // namespace allotrace::kernels
