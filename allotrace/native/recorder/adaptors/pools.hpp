// Events for the blocks inside pools, shared by the adaptors.
#pragma once

#include <utility>

#include "recorder/os/modules.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace {

struct PoolCall {
  int16_t pool;
  Name& name;
  uint64_t address, size;
  std::optional<const void*> stream;
  Memory memory = Memory::Device;  // used if CUDA's own calls do not show it
  uint32_t flags = 0;
  int device = kNone;           // kNone for the current device
  bool is_from_python = false;  // the native frames would be those of ctypes
  std::string_view label = {};  // the part of the pool that it comes from
};

// After the pool has answered. A failure has a result, and no address.
void log_pool_alloc(Thread& thread, const PoolCall& call, int result = 0);
// Before the pool is asked. Finish `event` once it has returned.
void begin_pool_event(Thread& thread, Event& event, Op op, const PoolCall& call);
// Writes an event that is already complete.
void log_pool_event(Thread& thread, Event& event, Op op, const PoolCall& call);
void log_pool_event(Thread& thread, Op op, const PoolCall& call);

// CUDA calls made during this object's lifetime are attributed to the pool.
class Within {
 public:
  explicit Within(int16_t pool) : thread_(Thread::get()), outer_(std::exchange(thread_.within, pool)) {}
  Within(const Within&) = delete;
  ~Within() { thread_.within = outer_; }

 private:
  Thread& thread_;
  const int16_t outer_;
};

int16_t active_allocator(const Thread& thread);

// For an allocator that cannot be wrapped: CUDA calls that come from this code are its own.
void set_allocator_code(Span code, int16_t pool);
bool has_allocator_code();
ALLOTRACE_APART int16_t allocator_in(const NativePath& path);

// Whether an allocator has recorded an event on this thread since this was last asked.
bool take_allocators_record();
ALLOTRACE_APART void note_allocators_record();

// Hooks the RMM resources of any binary loaded since last time. Returns whether a pool's type has been hooked.
ALLOTRACE_APART bool look_for_new_resources();

}  // namespace allotrace
