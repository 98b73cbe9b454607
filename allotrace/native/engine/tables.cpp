#include "tables.hpp"

#include <sys/mman.h>

#include <cstdlib>

namespace allotrace {

void* add_output(Outputs* outputs, size_t count, size_t item_size, uint64_t layout) {
  if (outputs->count == Outputs::kCapacity) throw std::logic_error("too many outputs");
  const size_t bytes = count * item_size, page = 1 << 16;
  void* data = std::malloc(bytes ? bytes : 1);
  if (!data) throw std::bad_alloc();
  // As NumPy does for its large arrays: most of the time that it takes to fill one goes to page faults.
  if (bytes >= 4 << 20) {
    madvise(static_cast<char*>(data) + page - reinterpret_cast<uintptr_t>(data) % page, bytes - page, MADV_HUGEPAGE);
  }
  outputs->tables[outputs->count++] = {data, int64_t(count), layout};
  return data;
}

void discard(Outputs* outputs) {
  while (outputs->count) std::free(outputs->tables[--outputs->count].data);
}

ALLOTRACE_EXPORT void allotrace_free(void* data) { std::free(data); }

}  // namespace allotrace
