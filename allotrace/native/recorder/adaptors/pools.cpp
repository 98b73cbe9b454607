#include "pools.hpp"

#include <algorithm>

#include "limits.hpp"
#include "recorder/cuda/cupti.hpp"
#include "recorder/cuda/handles.hpp"
#include "recorder/cuda/memory_map.hpp"
#include "recorder/deep/deep.hpp"
#include "recorder/facts/facts.hpp"
#include "recorder/kernels/kernels.hpp"

namespace allotrace {
namespace {

Span allocator_code;
std::atomic<int16_t> allocator_code_pool{0};
thread_local bool allocator_has_recorded = false;

// In a recording that began late, the slab is not on the map, and kernels' pointers into it would be passed over.
ALLOTRACE_COLD Memory find_slab(const PoolCall& call) {
  uint64_t start = 0;
  const Region region = ask_driver(call.address, &start);
  if (region.memory == Memory::Unknown) return call.memory;
  const Lock lock(Recorder::get().mutex());
  state<MemoryMap>(lock).add(start, region);
  return region.memory;
}

// False if the block's kind of memory has to be asked for first.
bool append_allocation(Thread& thread, Event& event, bool is_memory_known, facts::TensorFacts& tensor,
                       const Lock& lock) {
  if (thread.epoch != Recorder::get().epoch()) return true;
  if (!is_memory_known) {
    const MemoryMap::Found* const found = state<MemoryMap>(lock).look_up(event.address);
    if (!found) return false;
    event.memory = found->memory;
  }
  Recorder::get().append(event, lock);
  tensor.write(thread, event, lock);
  return true;
}

void describe(Thread& thread, Event& event, Op op, const PoolCall& call) {
  if (op == Op::Alloc && !thread.context) find_driver();
  if (!thread.context || call.device != thread.device) track_current_context(thread);
  // A default stream is that of the block's device, which need not be the current one.
  const int16_t current = std::exchange(thread.device, call.device == kNone ? thread.device : call.device);
  init_event(event, thread, op);
  if (call.stream) set_stream(event, thread, *call.stream);
  thread.device = current;
  event.pool = call.pool;
  event.name = Recorder::get().id_of(call.name);
  if (!call.label.empty()) event.label = Recorder::get().id_of(call.label, Lock(Recorder::get().mutex()));
  event.address = call.address;
  event.size = call.size;
  event.flags = call.flags;
  if (op == Op::Free && deep::is_enabled()) deep::pool_freeing(event);
  if (kernels::is_enabled()) kernels::on_pool_event(event);
  if (op != Op::Reclaim) {
    const Native native = op == Op::Alloc ? Native::Always : Native::IfNoPython;
    event.stack = capture_stack(thread, call.is_from_python ? Native::Never : native);
  }
}

}  // namespace

ALLOTRACE_HOT void log_pool_alloc(Thread& thread, const PoolCall& call, int result) {
  Event event;
  describe(thread, event, Op::Alloc, call);
  event.memory = call.memory;
  event.result = result;
  if (result) event.value = free_bytes();
  facts::TensorFacts tensor(thread, event);
  bool is_memory_known = !call.address || !is_subscribed();
  while (!append_allocation(thread, event, is_memory_known, tensor, Lock(Recorder::get().mutex()))) {
    event.memory = find_slab(call), is_memory_known = true;
  }
  limits::after_request(thread, event);
  facts::allocated(event, tensor);
  if (deep::is_enabled()) deep::pool_allocated(thread, event);
}

void begin_pool_event(Thread& thread, Event& event, Op op, const PoolCall& call) {
  describe(thread, event, op, call);
  Recorder::get().write(event, thread.epoch);
  if (op == Op::Free) facts::freed(event);
}

ALLOTRACE_HOT void log_pool_event(Thread& thread, Event& event, Op op, const PoolCall& call) {
  describe(thread, event, op, call);
  event.result = 0;
  Recorder::get().write(event, thread.epoch);
  if (op == Op::Free) facts::freed(event);
}

ALLOTRACE_APART void log_pool_event(Thread& thread, Op op, const PoolCall& call) {
  Event event;
  log_pool_event(thread, event, op, call);
}

int16_t active_allocator(const Thread& thread) {
  return thread.within ? thread.within : thread.rmm.prefetching ? thread.rmm.pool : 0;
}

void set_allocator_code(Span code, int16_t pool) {
  allocator_code = code;
  allocator_code_pool.store(pool, std::memory_order_release);
}

bool take_allocators_record() { return std::exchange(allocator_has_recorded, false); }

void note_allocators_record() { allocator_has_recorded = true; }

bool has_allocator_code() { return allocator_code_pool.load(std::memory_order_acquire); }

int16_t allocator_in(const NativePath& path) {
  const auto is_allocators = [](const NativePath::Return& each) { return allocator_code.holds(each.address); };
  return std::any_of(path.returns.begin(), path.returns.end(), is_allocators) ? allocator_code_pool.load() : 0;
}

}  // namespace allotrace
