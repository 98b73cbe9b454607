// Stands in for PyTorch's caching allocator. With REPORTS it is libc10, and otherwise libc10_cuda.
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>

struct CUstream_st;

namespace c10 {

struct Device {
  int8_t type, index;
};

void reportMemoryUsageToProfiler(void*, int64_t, size_t, size_t, Device);
void reportOutOfMemoryToProfiler(int64_t, size_t, size_t, Device);

#ifdef REPORTS

void reportMemoryUsageToProfiler(void*, int64_t, size_t, size_t, Device) {}
void reportOutOfMemoryToProfiler(int64_t, size_t, size_t, Device) {}

#else

namespace cuda {

struct CUDAStream {
  Device device;
  int64_t id;
  CUstream_st* stream() const;
};

int64_t current = 0;
CUstream_st* CUDAStream::stream() const { return reinterpret_cast<CUstream_st*>(id); }
CUDAStream getCurrentCUDAStream(int8_t device) { return {{1, device}, current}; }

namespace CUDACachingAllocator {

struct TraceEntry {
  uint64_t words[10];
};

std::function<void(const TraceEntry&)> tracker;

namespace Native {
struct NativeCachingAllocator {
  void attachAllocatorTraceTracker(std::function<void(const TraceEntry&)>);
} instance;
void NativeCachingAllocator::attachAllocatorTraceTracker(std::function<void(const TraceEntry&)> f) { tracker = f; }
}  // namespace Native

void* allocator = &Native::instance;

// FAKE_LAYOUT is that of 2.8 and later, that of 2.4 to 2.7, or one that no release has.
void trace(uint64_t action, uint64_t address, uint64_t size, uint64_t pool) {
  const std::string layout = std::getenv("FAKE_LAYOUT");
  const uint64_t stream = current, clock = uint64_t{1} << 50;
  if (!tracker) return;
  if (layout == "new") tracker({action, address, 0, 0, stream, size, 0, pool, clock});
  if (layout == "old") tracker({action, address, 0, 0, stream, size, clock, 0xBAD});
  if (layout == "unknown") tracker({action, clock, address, 0, 0, stream, size});
}

extern "C" void fake_set_stream(int64_t stream) { current = stream; }

extern "C" void fake_allocate(uint64_t address, uint64_t size, uint64_t pool) {
  const int64_t rounded = (size + 511) / 512 * 512;
  trace(address ? 0 : 8, address, size, pool);
  address ? reportMemoryUsageToProfiler(reinterpret_cast<void*>(address), rounded, 0, 0, {1, 0})
          : reportOutOfMemoryToProfiler(rounded, 0, 0, {1, 0});
}

extern "C" void fake_free(uint64_t address, uint64_t size, uint64_t pool) {
  trace(1, address, size, pool);
  trace(2, address, size, pool);
  reportMemoryUsageToProfiler(reinterpret_cast<void*>(address), -int64_t((size + 511) / 512 * 512), 0, 0, {1, 0});
}

}  // namespace CUDACachingAllocator
}  // namespace cuda

#endif

}  // namespace c10
