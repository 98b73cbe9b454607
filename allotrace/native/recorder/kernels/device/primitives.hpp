// The device's operations, with plain forms for one thread of the host, on which the tests run the same code.
#pragma once

#include "layout.hpp"

namespace allotrace::kernels {

#ifdef __CUDACC__
#define ALLOTRACE_DEVICE static __device__ __forceinline__
#define ALLOTRACE_MEMBER __device__ __forceinline__
#define ALLOTRACE_RARE static __device__ __noinline__
using Wide = unsigned long long;
ALLOTRACE_DEVICE Wide* wide(uint64_t* at) { return reinterpret_cast<Wide*>(at); }
// With no bits, these two touch no memory.
ALLOTRACE_DEVICE void set_bits(uint32_t* at, uint32_t bits) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p red.global.or.b32 [%0], %1;}" ::"l"(at), "r"(bits));
}
ALLOTRACE_DEVICE uint32_t untouched(const Cell* cell, uint32_t bits) {
  uint32_t read = 0, written = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];}"
               : "+r"(read), "+r"(written)
               : "l"(cell), "r"(bits));
  return bits & ~(read | written);
}
ALLOTRACE_DEVICE Head head_at(uint64_t address) {
  Head head;
  uint64_t rest;
  asm volatile("ld.global.v2.b64 {%0, %1}, [%2];" : "=l"(head.start), "=l"(rest) : "l"(address));
  head.size = rest, head.bits = rest >> 32;
  return head;
}
// Keeps the compiler from holding on to what a value was made from.
ALLOTRACE_DEVICE uint32_t settled(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
ALLOTRACE_DEVICE uint32_t add(uint32_t* at, uint32_t value) { return atomicAdd(at, value); }
ALLOTRACE_DEVICE uint64_t add(uint64_t* at, uint64_t value) { return atomicAdd(wide(at), value); }
ALLOTRACE_DEVICE uint32_t raise(uint32_t* at, uint32_t value) { return atomicMax(at, value); }
ALLOTRACE_DEVICE uint64_t raise(uint64_t* at, uint64_t value) { return atomicMax(wide(at), value); }
ALLOTRACE_DEVICE uint64_t claim(uint64_t* at, uint64_t value) { return atomicCAS(wide(at), 0, value); }
ALLOTRACE_DEVICE uint32_t lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
ALLOTRACE_DEVICE uint32_t bit_width(uint32_t bits) { return 32 - __clz(bits); }
ALLOTRACE_DEVICE void fence() { __threadfence_system(); }
ALLOTRACE_DEVICE uint32_t cta_index() { return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
ALLOTRACE_DEVICE uint32_t thread_index() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
ALLOTRACE_DEVICE uint64_t grid_id() {
  uint64_t id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return id;
}
ALLOTRACE_DEVICE void store(Witness* at, const Witness& witness) {
  *reinterpret_cast<uint4*>(at) = reinterpret_cast<const uint4&>(witness);
}
ALLOTRACE_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#else
#define ALLOTRACE_DEVICE inline
#define ALLOTRACE_MEMBER
#define ALLOTRACE_RARE inline
inline void set_bits(uint32_t* at, uint32_t bits) {
  if (bits) *at |= bits;
}
inline uint32_t untouched(const Cell* cell, uint32_t bits) { return bits ? bits & ~(cell->read | cell->written) : 0; }
template <class Word>
Word add(Word* at, Word value) {
  return (*at += value) - value;
}
template <class Word>
Word raise(Word* at, Word value) {
  const Word old = *at;
  if (value > old) *at = value;
  return old;
}
inline uint64_t claim(uint64_t* at, uint64_t value) { return *at ? *at : (*at = value, 0); }
inline uint32_t lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
inline uint32_t bit_width(uint32_t bits) { return bits ? 32 - __builtin_clz(bits) : 0; }
inline uint32_t settled(uint32_t value) { return value; }
inline void fence() {}
inline void store(Witness* at, const Witness& witness) { *at = witness; }
inline Head head_at(uint64_t address) { return *reinterpret_cast<const Head*>(address); }
uint64_t grid_id();
uint32_t cta_index();
uint32_t thread_index();
uint64_t nanoseconds();
#endif

// Past the multiprocessor's own cache.
template <class Word>
ALLOTRACE_DEVICE Word fresh(const Word* at) {
  return *static_cast<const volatile Word*>(at);
}

// How many of `count` rising values are at most `wanted`.
template <class ValueAt>
ALLOTRACE_DEVICE uint32_t rank(uint32_t count, uint64_t wanted, ValueAt value_at) {
  uint32_t low = 0;
  while (low < count) {
    const uint32_t middle = (low + count) / 2;
    value_at(middle) <= wanted ? low = middle + 1 : count = middle;
  }
  return low;
}

}  // namespace allotrace::kernels
