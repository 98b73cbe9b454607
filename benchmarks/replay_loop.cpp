// The yardstick of replay_gpu.py: the same requests, given to RMM's pool by a bare loop.
//
//   replay_loop POOL_BYTES < requests
//
// Each line is `0 size 0` to allocate, or `1 size line` to free what that line allocated. It prints the seconds taken.
#include <chrono>
#include <iostream>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <string>
#include <vector>

struct Request {
  bool frees;
  size_t size, partner;
  void* address;
};

int main(int, char** arguments) {
  std::vector<Request> requests;
  for (Request request{}; std::cin >> request.frees >> request.size >> request.partner;) requests.push_back(request);
  rmm::mr::pool_memory_resource pool(rmm::mr::cuda_memory_resource{}, std::stoull(arguments[1]));
  const cuda::stream_ref stream{cudaStream_t{nullptr}};
  const auto began = std::chrono::steady_clock::now();
  for (Request& request : requests) {
    if (request.frees) {
      pool.deallocate(stream, requests[request.partner].address, request.size, 256);
    } else {
      request.address = pool.allocate(stream, request.size, 256);
    }
  }
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count() << "\n";
}
