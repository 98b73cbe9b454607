#include "arena.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cstdint>

namespace allotrace::arena {
namespace {

constexpr size_t kHugePage = 2 << 20, kCacheLine = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kBytes = 0;  // so that the sanitizer sees each block
#else
constexpr size_t kBytes = 2 * kHugePage;
#endif

char space[kBytes + kHugePage];
std::atomic<size_t> used{0};

uintptr_t start() { return (reinterpret_cast<uintptr_t>(space) + kHugePage - 1) & -kHugePage; }

}  // namespace

// Whole cache lines, so that no two threads share one.
void* allocate(size_t bytes) {
  bytes = (bytes + kCacheLine - 1) & -kCacheLine;
  const size_t at = used.fetch_add(bytes, std::memory_order_relaxed);
  if (at + bytes > kBytes) return ::operator new(bytes, std::align_val_t{kCacheLine});
  if (!at) madvise(reinterpret_cast<void*>(start()), kBytes, MADV_HUGEPAGE);
  return reinterpret_cast<void*>(start() + at);
}

void free(void* memory) {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  if (address < start() || address >= start() + kBytes) ::operator delete(memory, std::align_val_t{kCacheLine});
}

}  // namespace allotrace::arena
