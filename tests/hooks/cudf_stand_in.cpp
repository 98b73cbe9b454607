// Stands in for cuDF's pinned pool: the tables through which CCCL calls a resource, laid out and named as in
// cuDF 26.10.
#include <cstddef>
#include <cstdint>

namespace {

struct TypeInfo {
  const void* methods;
  const char* name;
};

struct Table {
  uint64_t cookie;
  const TypeInfo* type;
  const void *first, *second;
};

struct ObjectInfo {
  const void* unused;
  const TypeInfo* type;
};

// The resource is the address of the block that it gives out every time.
void* allocate(void* resource, const void*, size_t, size_t) { return resource; }
void deallocate(void*, const void*, void*, size_t, size_t) {}

constexpr uint64_t kCookie = 0xDEADBEEF00000000;
const TypeInfo kRtti{nullptr, "N4cuda6__rttiE"};
const TypeInfo kAsync{nullptr, "__ibasic_async_resourceIJEEEJXadL_ZNS3_16__allocate_async10stream_refEmmEEPvmmEEEEE"};
const TypeInfo kTypes[] = {{nullptr, "*N4cudf12_GLOBAL__N_141pinned_pool_with_fallback_memory_resourceE"},
                           {nullptr, "*N4cudf12_GLOBAL__N_126new_delete_memory_resourceE"},
                           {nullptr, "N3rmm2mr27pinned_host_memory_resourceE"}};
const ObjectInfo kObjects[] = {{nullptr, &kTypes[0]}, {nullptr, &kTypes[1]}, {nullptr, &kTypes[2]}};

#define TABLES(n)                                                                                                  \
  {                                                                                                                \
    {kCookie, &kRtti, nullptr, &kObjects[n]}, { kCookie, &kAsync, (const void*)allocate, (const void*)deallocate } \
  }

}  // namespace

extern "C" const Table tables[][2] = {TABLES(0), TABLES(1), TABLES(2)};
