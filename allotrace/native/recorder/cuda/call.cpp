#include "call.hpp"

#include "memory_map.hpp"

namespace allotrace {

ALLOTRACE_COLD static void lengthen(arena::Vector<Event>& events) { events.emplace_back(); }

ALLOTRACE_HOT Event& Call::add(Op op, uint32_t flags) {
  if (open_.events.begin() + open_.count == open_.events.end()) lengthen(open_.events);
  Event& event = open_.events[open_.count++];
  init_event(event, thread, op);
  event.flags = flags | (open_.count > 1 ? flag::Batch : 0);
  event.graph = graph;
  return event;
}

Event& Call::add(Op op, const void* stream, uint32_t flags) {
  Event& event = add(op, flags);
  if (graph == kNone) set_stream(event, thread, stream, per_thread_);
  return event;
}

Event& Call::on_event(Op op, const void* handle) {
  Event& event = add(op);
  event.cuda_event = event_id(thread, handle);
  return event;
}

Event& Call::alloc(uint64_t size, Memory memory, uint32_t flags) {
  Event& event = add(Op::Alloc, flags);
  event.size = size;
  event.memory = memory;
  return event;
}

Event& Call::alloc_async(uint64_t size, const void* stream) {
  Event& event = alloc(size, Memory::Device, flag::Async);
  set_stream(event, thread, stream, per_thread_);
  return event;
}

void Call::allocated(uint64_t address, bool write_combined) {
  Event& event = first();
  event.address = address;
  changed = true;
  const Lock lock(Recorder::get().mutex());
  state<MemoryMap>(lock).add(address, {end_of(address, event.size), event.memory, false, false, write_combined});
}

Event& Call::free(uint64_t address) {
  Event& event = add(Op::Free);
  event.address = address;
  event.memory = region_at(address).memory;
  // Taken off the map before the call: once it is under way, another thread may be given the address. If the free
  // fails, later lookups get the block from the driver.
  if (!open_.api->is_runtime) {
    const Lock lock(Recorder::get().mutex());
    state<MemoryMap>(lock).remove(address);
  }
  return event;
}

Event& Call::free_async(uint64_t address, const void* stream) {
  Event& event = free(address);
  event.flags |= flag::Async;
  set_stream(event, thread, stream, per_thread_);
  return event;
}

Event& Call::range(Event& event, uint64_t address, uint64_t size) {
  const Region region = region_at(address);
  event.address = address;
  event.size = size;
  event.memory = region.memory;
  if (region.sync_memops) event.flags |= flag::Blocking;
  return event;
}

Event& Call::copy(uint64_t target, uint64_t source, uint64_t size, Stream stream) {
  Event& event = range(add(Op::Copy, stream.value_or(nullptr), stream ? flag::Async : 0), target, size);
  const Region region = region_at(source);
  event.source = source;
  event.source_memory = region.memory;
  if (region.sync_memops) event.flags |= flag::Blocking;
  return event;
}

Event& Call::copy(uint64_t target, uint64_t source, const Shape& shape, Stream stream) {
  Event& event = copy(target, source, uint64_t(shape.width) * shape.height * shape.depth, stream);
  event.shape = shape;
  return event;
}

Event& Call::memset(uint64_t target, uint64_t size, Stream stream) {
  return range(add(Op::Memset, stream.value_or(nullptr), stream ? flag::Async : 0), target, size);
}

Event& Call::memset(uint64_t target, const Shape& shape, Stream stream) {
  Event& event = memset(target, uint64_t(shape.width) * shape.height * shape.depth, stream);
  event.shape = shape;
  return event;
}

}  // namespace allotrace
