// A program with no Python, which allocates from the made-up CUDA: `client THREADS BLOCKS`.
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>

#include <cstdint>
#include <cstdlib>
#include <thread>
#include <vector>

extern "C" {
void fake_name(int domain, uint32_t id, const char* name);
void fake_init();
void fake_callback(int domain, uint32_t id, int is_exit, const void* parameters, int result);
}

constexpr int kDriver = CUPTI_CB_DOMAIN_DRIVER_API;
constexpr uint32_t kAlloc = CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2, kFree = CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2;

void allocate_and_free(uint64_t address, uint64_t size) {
  const uint64_t parameters[] = {reinterpret_cast<uint64_t>(&address), size};
  for (int is_exit : {0, 1}) fake_callback(kDriver, kAlloc, is_exit, parameters, 0);
  for (int is_exit : {0, 1}) fake_callback(kDriver, kFree, is_exit, &address, 0);
}

// Their frames are of one size, so only a return address tells their stacks apart.
void odd(uint64_t address, uint64_t size) { allocate_and_free(address, size); }
void even(uint64_t address, uint64_t size) { allocate_and_free(address, size); }

void work(uint64_t thread, int blocks) {
  for (int size = 1; size <= blocks; ++size) (size % 2 ? odd : even)((thread + 1) << 40, size);  // the caller
}

int main(int, char** arguments) {
  fake_name(kDriver, kAlloc, "cuMemAlloc_v2");
  fake_name(kDriver, kFree, "cuMemFree_v2");
  fake_init();
  std::vector<std::thread> threads;
  for (int i = 0; i < std::atoi(arguments[1]); ++i) threads.emplace_back(work, i, std::atoi(arguments[2]));
  for (std::thread& thread : threads) thread.join();
}
