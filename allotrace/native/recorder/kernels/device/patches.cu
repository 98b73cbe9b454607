// The functions that the Sanitizer API calls before a kernel's accesses to global memory. A launch that is not watched
// has no data. They never report an error, which would end the warp.
#include <sanitizer_patching.h>

#include "on_access.hpp"

using namespace allotrace::kernels;

namespace {

ALLOTRACE_DEVICE SanitizerPatchResult touch(void* data, uint64_t pc, uint64_t address, uint32_t size, Kind kind,
                                            uint32_t used = kAllBytes) {
  if (data) on_access(*static_cast<const Watch*>(data), address, size, pc, kind, used);
  return SANITIZER_PATCH_SUCCESS;
}

}  // namespace

#define PATCH extern "C" __device__ __noinline__ SanitizerPatchResult

PATCH allotrace_access(void* data, uint64_t pc, void* address, uint32_t size, uint32_t flags, const void* more) {
  const bool reads = flags & SANITIZER_MEMORY_DEVICE_FLAG_READ, writes = flags & SANITIZER_MEMORY_DEVICE_FLAG_WRITE;
  if (flags & SANITIZER_MEMORY_DEVICE_FLAG_PREFETCH) return SANITIZER_PATCH_SUCCESS;
  const uint32_t used = !writes && more ? *static_cast<const uint32_t*>(more) : kAllBytes;
  return touch(data, pc, uint64_t(address), size, !writes ? Read : reads ? Atomic : Write, used);
}

// A copy that only fills with zeros has no source.
PATCH allotrace_async_load(void* data, uint64_t pc, void* source, uint32_t, uint32_t size) {
  return touch(source ? data : nullptr, pc, uint64_t(source), size, Read);
}

// Bulk copies count in pieces of 16 bytes, and have a mask in the upper half.
PATCH allotrace_bulk_load(void* data, uint64_t pc, uint64_t source, uint32_t, uint32_t, uint32_t pieces, uint32_t) {
  return touch(data, pc, source, (pieces & 0xffff) * 16, Read);
}

PATCH allotrace_bulk_store(void* data, uint64_t pc, uint64_t target, uint32_t, uint32_t pieces) {
  return touch(data, pc, target, (pieces & 0xffff) * 16, Write);
}

PATCH allotrace_bulk_reduction(void* data, uint64_t pc, uint64_t target, uint32_t, uint32_t pieces) {
  return touch(data, pc, target, (pieces & 0xffff) * 16, Atomic);
}
