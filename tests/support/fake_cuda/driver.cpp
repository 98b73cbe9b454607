// Stands in for libcuda and libcupti, so that the real recorder can be driven with made-up callbacks.
#include <cuda.h>
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

struct Kernel {
  const char* name;
  size_t count;
  size_t sizes[32];
};

std::map<std::pair<int, uint32_t>, std::string> names;
std::atomic<bool> enabled[8][2048];
std::atomic<CUpti_CallbackFunc> subscriber;
std::atomic<bool> is_started;
thread_local int device;
std::atomic<CUstream> capturing;

// A stream's writes happen at once unless it is stalled. Its waits are put off until `fake_finish`.
struct Stream {
  bool is_stalled = false;
  std::vector<std::function<void()>> queue;
};
std::map<CUstream, Stream> streams;
std::mutex streams_mutex;

std::atomic<uint32_t>& word_at(CUdeviceptr address) { return *reinterpret_cast<std::atomic<uint32_t>*>(address); }

CUcontext context() { return reinterpret_cast<CUcontext>(0x1000 + device); }

}  // namespace

extern "C" {

void fake_name(int domain, uint32_t id, const char* name) { names[{domain, id}] = name; }
void fake_set_device(int index) { device = index; }
void fake_other_profiler() {
  subscriber = [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {};
}
int fake_has_subscriber() { return subscriber != nullptr; }

void fake_init() {
  is_started = true;
  const char* path = std::getenv("CUDA_INJECTION64_PATH");
  if (void* library = path ? dlopen(path, RTLD_NOW) : nullptr) {
    reinterpret_cast<int (*)()>(dlsym(library, "InitializeInjection"))();
  }
}

void fake_sanitizer_call(int domain, uint32_t id, int is_exit, const void* parameters, int* result, CUcontext context);

void fake_callback(int domain, uint32_t id, int is_exit, const void* parameters, int result) {
  CUpti_CallbackData data{};
  data.callbackSite = is_exit ? CUPTI_API_EXIT : CUPTI_API_ENTER;
  data.functionParams = parameters;
  data.functionReturnValue = &result;
  data.context = context();
  const CUpti_CallbackFunc function = subscriber;
  if (function && enabled[domain][id]) function(nullptr, CUpti_CallbackDomain(domain), id, &data);
  fake_sanitizer_call(domain, id, is_exit, parameters, &result, context());
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc function, void*) {
  if (subscriber) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  subscriber = function;
  *handle = reinterpret_cast<CUpti_SubscriberHandle>(1);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  subscriber = nullptr;
  for (auto& domain : enabled) {
    for (auto& flag : domain) flag = false;
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  enabled[domain][id] = on;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  const auto found = names.find({domain, id});
  if (found == names.end()) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = found->second.c_str();
  return CUPTI_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* current) {
  return *current = context(), is_started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult cuCtxGetDevice(CUdevice* current) { return *current = device, CUDA_SUCCESS; }
CUresult cuCtxGetDevice_v2(CUdevice* owner, CUcontext of) { return *owner = uintptr_t(of) - 0x1000, CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  const char* wanted = std::getenv("FAKE_DRIVER_VERSION");
  return *version = wanted ? std::atoi(wanted) : 13000, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) { return std::strncpy(name, "Fake card", size), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = size_t{8} << 30, CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return *free = 7'000'000'000, cuDeviceTotalMem(total, 0); }

CUresult cuFuncGetName(const char** name, CUfunction function) {
  return *name = reinterpret_cast<Kernel*>(function)->name, CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  const auto& kernel = *reinterpret_cast<Kernel*>(function);
  if (index >= kernel.count) return CUDA_ERROR_INVALID_VALUE;
  *offset = 0;
  for (size_t i = 0; i < index; ++i) *offset += (kernel.sizes[i] + 7) / 8 * 8;
  return *size = kernel.sizes[index], CUDA_SUCCESS;
}

// Enough for a deep recording to set itself up. No kernel runs, so it learns nothing of device memory.
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return *id = device, CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }
CUresult cuMemHostRegister(void*, size_t, unsigned) { return CUDA_SUCCESS; }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* to, void* at, unsigned) { return *to = CUdeviceptr(at), CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* memory, size_t size) {
  return *memory = CUdeviceptr(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
         CUDA_SUCCESS;
}
CUresult cuMemsetD32Async(CUdeviceptr, unsigned, size_t, CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream*, unsigned) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent* event, unsigned) {
  static std::atomic<uintptr_t> last{0};
  return *event = reinterpret_cast<CUevent>(++last), CUDA_SUCCESS;
}

void fake_capture(CUstream stream) { capturing = stream; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return *status = CUstreamCaptureStatus(stream && stream == capturing), CUDA_SUCCESS;
}

void fake_stall(CUstream stream) {
  const std::lock_guard lock(streams_mutex);
  streams[stream].is_stalled = true;
}

// Returns when the device would have run all of the stream's work. The recorder is told nothing.
void fake_finish(CUstream stream) {
  std::unique_lock lock(streams_mutex);
  const Stream finished = std::exchange(streams[stream], {});
  lock.unlock();
  for (const auto& work : finished.queue) work();
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  const std::lock_guard lock(streams_mutex);
  const auto write = [=] { word_at(address) = value; };
  streams[stream].is_stalled ? streams[stream].queue.push_back(write) : write();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  const std::lock_guard lock(streams_mutex);
  streams[stream].queue.push_back([=] {
    while (int32_t(word_at(address) - value) < 0) std::this_thread::yield();
  });
  return CUDA_SUCCESS;
}

// Long runs need more calls than Python can make. Step n allocates n bytes, gives them to a kernel, and frees them.
// `begun`, if there is one, counts the steps whose allocation has returned.
void fake_steps(uint64_t first, uint64_t stop, volatile uint64_t* begun) {
  static Kernel kernel{"step", 2, {8, 8}};
  const auto call = [](uint32_t id, const void* parameters) {
    for (int is_exit : {0, 1}) fake_callback(CUPTI_CB_DOMAIN_DRIVER_API, id, is_exit, parameters, 0);
  };
  for (uint64_t step = first; step < stop; ++step) {
    uint64_t address = (0x500 + step % 61) << 36;
    const uint64_t allocation[] = {reinterpret_cast<uint64_t>(&address), step};
    call(CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2, allocation);
    if (begun) *begun = step;
    void* arguments[] = {&address, &step};
    const struct {
      Kernel* function;
      unsigned sizes[7];
      void *stream, **arguments, **extra;
    } launch{&kernel, {1, 1, 1, 64, 1, 1, 0}, nullptr, arguments, nullptr};
    call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &launch);
    call(CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2, &address);
  }
}

// As the runtime does with a stream's handle before CUPTI hears of the call.
int fake_follow(int** handle) { return **handle; }

}  // extern "C"
