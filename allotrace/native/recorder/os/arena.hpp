// Memory for the small tables that every event reads.
//
// On the heap they would lie among the program's objects, each on a page of its own, and a framework leaves the
// processor no room to remember where those pages are. Here they lie side by side, on a huge page if there is one.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

#include "recorder/inlining.hpp"

namespace allotrace::arena {

// Nothing is given out twice. Once the arena is full, these go to the heap.
ALLOTRACE_COLD void* allocate(size_t bytes);
ALLOTRACE_COLD void free(void* memory);

template <class Type>
struct Allocator {
  using value_type = Type;

  Allocator() = default;
  template <class Other>
  Allocator(const Allocator<Other>&) {}

  Type* allocate(size_t count) { return static_cast<Type*>(arena::allocate(count * sizeof(Type))); }
  void deallocate(Type* memory, size_t) { free(memory); }
  bool operator==(const Allocator&) const { return true; }
  bool operator!=(const Allocator&) const { return false; }
};

template <class Type>
using Vector = std::vector<Type, Allocator<Type>>;

// The base of a class whose `new` takes from the arena.
struct Resident {
  static void* operator new(size_t bytes) { return allocate(bytes); }
  static void operator delete(void* memory) { free(memory); }
};

}  // namespace allotrace::arena
