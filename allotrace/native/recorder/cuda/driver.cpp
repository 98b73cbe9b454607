#include "driver.hpp"

#include <dlfcn.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <set>

namespace allotrace {
namespace {

const Driver absent;
std::atomic<const Driver*> current{&absent};

struct DescribedDevices : std::set<int> {};

ALLOTRACE_COLD void describe_device(CUdevice device) {
  Recorder& recorder = Recorder::get();
  {
    const Lock lock(recorder.mutex());
    if (!state<DescribedDevices>(lock).insert(device).second) return;
  }
  const auto note = [&](const char* key, const std::string& value) {
    recorder.note("device." + std::to_string(device) + "." + key, value);
  };
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver().cuDeviceGetAttribute(&value, which, device);
    return std::to_string(value);
  };
  char name[256] = {};
  driver().cuDeviceGetName(name, sizeof name - 1, device);
  note("name", name);
  CUuuid uuid{};
  driver().cuDeviceGetUuid_v2(&uuid, device);
  for (int i = 0; i < 16; ++i) std::snprintf(name + 2 * i, 3, "%02x", static_cast<unsigned char>(uuid.bytes[i]));
  note("uuid", name);
  size_t total = 0;
  driver().cuDeviceTotalMem_v2(&total, device);
  note("total_bytes", std::to_string(total));
  note("compute_capability", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) + "." +
                                 attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  note("concurrent_managed_access", attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS));
  note("pageable_memory_access", attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS));
  // The driver's file is named for its release: libcuda.so.580.65.06.
  Dl_info library;
  char path[PATH_MAX];
  if (dladdr(reinterpret_cast<void*>(driver().cuCtxGetDevice.address), &library) && realpath(library.dli_fname, path)) {
    if (const char* release = std::strstr(path, "libcuda.so.")) recorder.note("version.driver", release + 11);
  }
  int version = 0;
  driver().cuDriverGetVersion(&version);
  recorder.note("version.cuda", std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10));
}

}  // namespace

const Driver& driver() { return *current.load(std::memory_order_acquire); }

bool find_driver() {
  if (&driver() != &absent) return true;
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  auto* found = new Driver;
#define F(name) found->name.address = reinterpret_cast<decltype(&::name)>(dlsym(library, #name));
  ALLOTRACE_DRIVER_FUNCTIONS(F)
#undef F
  current.store(found, std::memory_order_release);
  return true;
}

ALLOTRACE_COLD static void enter_context(Thread& thread, CUcontext context) {
  CUdevice device;
  if (driver().cuCtxGetDevice(&device) != CUDA_SUCCESS) return;
  thread.context = context;
  thread.device = device;
  Recorder::get().set_cuda_started();
  describe_device(device);
}

void track_context(Thread& thread, CUcontext context) {
  if (context && context != thread.context) enter_context(thread, context);
}

void track_current_context(Thread& thread) {
  CUcontext context;
  if (driver().cuCtxGetCurrent(&context) == CUDA_SUCCESS) track_context(thread, context);
}

bool is_outside_capture(CUstream stream) {
  CUstreamCaptureStatus status;
  return !driver().cuStreamIsCapturing(stream, &status) && status == CU_STREAM_CAPTURE_STATUS_NONE;
}

int64_t free_bytes() {
  const RelaxedCapture relaxed;
  size_t free = 0, total = 0;
  driver().cuMemGetInfo_v2(&free, &total);
  return free;
}

}  // namespace allotrace
