#include "contexts.hpp"

#include <sys/mman.h>

namespace allotrace {

MappedMemory map_to_device(size_t bytes, unsigned flags) {
  void* const host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) return {};
  CUdeviceptr mapped;
  // After a fork, copy-on-write could move us off the pages that the device uses.
  if (madvise(host, bytes, MADV_DONTFORK) ||
      driver().cuMemHostRegister_v2(host, bytes, CU_MEMHOSTREGISTER_DEVICEMAP | flags) ||
      driver().cuMemHostGetDevicePointer_v2(&mapped, host, 0)) {
    return {};
  }
  return {static_cast<char*>(host), reinterpret_cast<char*>(mapped)};
}

}  // namespace allotrace
