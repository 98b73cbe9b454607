// The functions that the Sanitizer API calls before a kernel's accesses to global memory. A launch that is not watched
// has no data. They never report an error, which would end the warp.
#include <sanitizer_patching.h>

#include "on_access.hpp"

using namespace allotrace::kernels;

#define PATCH extern "C" __device__ __noinline__ SanitizerPatchResult

PATCH allotrace_access(void* data, uint64_t pc, void* address, uint32_t size, uint32_t flags, const void* used) {
  const bool reads = flags & SANITIZER_MEMORY_DEVICE_FLAG_READ, writes = flags & SANITIZER_MEMORY_DEVICE_FLAG_WRITE;
  // Releases before 13.4 do not tell an exchange from other atomics.
  uint32_t unused = flags & SANITIZER_MEMORY_DEVICE_FLAG_ATOMIC_WRITE_ONLY ? kAllBytes : 0;
  if (!writes & (size > 4) & (used != nullptr)) unused = ~*static_cast<const uint32_t*>(used);
  on_access(flags & SANITIZER_MEMORY_DEVICE_FLAG_PREFETCH ? 0 : uint64_t(data), uint64_t(address), size, pc,
            !writes ? Read
            : reads ? Atomic
                    : Write,
            unused);
  return SANITIZER_PATCH_SUCCESS;
}

// A copy that only fills with zeros has no source.
PATCH allotrace_async_load(void* data, uint64_t pc, void* source, uint32_t, uint32_t size) {
  on_access(source ? uint64_t(data) : 0, uint64_t(source), size, pc, Read);
  return SANITIZER_PATCH_SUCCESS;
}

// Bulk copies count in pieces of 16 bytes, and have a mask in the upper half.
static __device__ SanitizerPatchResult bulk(void* data, uint64_t pc, uint64_t address, uint32_t pieces, Kind kind) {
  if (data) on_any_access(uint64_t(data), address, (pieces & 0xffff) * 16, pc, kind, kAllBytes);
  return SANITIZER_PATCH_SUCCESS;
}

PATCH allotrace_bulk_load(void* data, uint64_t pc, uint64_t source, uint32_t, uint32_t, uint32_t pieces, uint32_t) {
  return bulk(data, pc, source, pieces, Read);
}

PATCH allotrace_bulk_store(void* data, uint64_t pc, uint64_t target, uint32_t, uint32_t pieces) {
  return bulk(data, pc, target, pieces, Write);
}

PATCH allotrace_bulk_reduction(void* data, uint64_t pc, uint64_t target, uint32_t, uint32_t pieces) {
  return bulk(data, pc, target, pieces, Atomic);
}
