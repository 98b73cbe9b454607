// The yardsticks of replay_gpu.py: the same requests, given to RMM's pool by a bare loop. Each returns its seconds.
#include <chrono>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <vector>

namespace {

// It allocates, or frees what `partner` allocated.
struct Request {
  int64_t frees, size, partner;
};

template <class Resource>
double serve(Resource&& resource, const Request* requests, size_t count) {
  std::vector<void*> addresses(count);
  const cuda::stream_ref stream{cudaStream_t{nullptr}};
  const auto began = std::chrono::steady_clock::now();
  for (size_t i = 0; i < count; ++i) {
    if (requests[i].frees) {
      resource.deallocate(stream, addresses[requests[i].partner], requests[i].size, 256);
    } else {
      addresses[i] = resource.allocate(stream, requests[i].size, 256);
    }
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

}  // namespace

extern "C" double serve_from_current(const Request* requests, size_t count) {
  return serve(rmm::mr::get_current_device_resource_ref(), requests, count);
}

extern "C" double serve_from_own(const Request* requests, size_t count, size_t pool_bytes) {
  return serve(rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource{}, pool_bytes), requests, count);
}
