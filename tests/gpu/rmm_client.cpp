// Uses RMM the way cuDF does: from C++ worker threads, through the current device resource or a pool of its own.
#include <rmm/device_buffer.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <thread>
#include <vector>

extern "C" void allocate_in_threads(int threads, int count) {
  std::vector<std::thread> workers;
  for (int i = 0; i < threads; ++i) {
    workers.emplace_back([=] {
      for (int k = 0; k < count; ++k) rmm::device_buffer buffer(777, cuda::stream_ref{cudaStreamPerThread});
    });
  }
  for (std::thread& worker : workers) worker.join();
}

extern "C" void use_own_pool() {
  rmm::mr::pool_memory_resource pool(rmm::mr::cuda_memory_resource{}, 1 << 20);
  rmm::device_buffer buffer(888, cuda::stream_ref{cudaStreamPerThread}, pool);
}

int main() { use_own_pool(); }
