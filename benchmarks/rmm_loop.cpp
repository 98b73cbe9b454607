// Allocates and frees through RMM's current resource, as a C++ library does. recording.py times it.
#include <rmm/mr/per_device_resource.hpp>
#include <thread>
#include <vector>

extern "C" void allocate_and_free(int threads, int count) {
  std::vector<std::thread> workers;
  for (int i = 0; i < threads; ++i) {
    workers.emplace_back([=] {
      cudaSetDevice(0);
      auto resource = rmm::mr::get_current_device_resource_ref();
      const cuda::stream_ref stream{cudaStreamLegacy};
      for (int k = 0; k < count; ++k) resource.deallocate(stream, resource.allocate(stream, 1024, 256), 1024, 256);
    });
  }
  for (std::thread& worker : workers) worker.join();
}
