#include "handles.hpp"

#include <unordered_set>

namespace allotrace {
namespace {

struct Ids {
  std::unordered_map<const void*, int32_t> by_handle;
  int32_t next = 0;

  int32_t find(const void* handle) const {
    const auto found = by_handle.find(handle);
    return found == by_handle.end() ? kNone : found->second;
  }
  int32_t renew(const void* handle) { return by_handle[handle] = next++; }
};

struct Handles {
  Ids streams, events, graphs;
  std::unordered_map<int16_t, int32_t> legacy;  // by device
  std::unordered_set<const void*> announced;
};

// Writes an implicit create event for an object whose creation we did not see.
void introduce(Thread& thread, Op op, int32_t id, const void* handle, uint32_t flags, int16_t device,
               const Lock& lock) {
  Event event;
  init_event(event, thread, op);
  (op == Op::StreamCreate ? event.stream : event.cuda_event) = id;
  event.address = reinterpret_cast<uint64_t>(handle);
  event.flags = flags | flag::Implicit;
  event.device = device;
  event.result = event.within = 0;
  if (thread.epoch == Recorder::get().epoch()) Recorder::get().write(event, lock);
}

ALLOTRACE_COLD int32_t find_default_stream(Thread& thread, bool per_thread) {
  arena::Vector<int32_t>& ids = per_thread ? thread.own_streams : thread.legacy_streams;
  if (ids.size() <= static_cast<size_t>(thread.device)) ids.resize(thread.device + 1, kNone);
  int32_t& id = ids[thread.device];
  const Lock lock(Recorder::get().mutex());
  Handles& handles = state<Handles>(lock);
  if (!per_thread) {
    const auto [entry, is_new] = handles.legacy.try_emplace(thread.device, handles.streams.next);
    if (!is_new) return id = entry->second;
  }
  id = handles.streams.next++;
  introduce(thread, Op::StreamCreate, id, per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY,
            per_thread ? flag::PerThread : flag::Legacy, thread.device, lock);
  return id;
}

ALLOTRACE_APART int32_t created_stream(Thread& thread, const void* handle) {
  Recorder& recorder = Recorder::get();
  bool is_real = recorder.is_late();
  {
    const Lock lock(recorder.mutex());
    Handles& handles = state<Handles>(lock);
    if (const int32_t id = handles.streams.find(handle); id != kNone) return id;
    is_real |= handles.announced.erase(handle);
  }
  // The driver crashes on an invalid handle, so we ask only about one that is known to be good. The rest count as
  // blocking streams, which can hide a race and cannot invent one.
  unsigned flags = 0;
  CUdevice device = thread.device;
  if (is_real) {
    const auto stream = static_cast<CUstream>(const_cast<void*>(handle));
    driver().cuStreamGetFlags(stream, &flags);
    driver().cuStreamGetDevice(stream, &device);
  }
  const Lock lock(recorder.mutex());
  Ids& ids = state<Handles>(lock).streams;
  if (const int32_t id = ids.find(handle); id != kNone) return id;
  const int32_t id = ids.renew(handle);
  introduce(thread, Op::StreamCreate, id, handle, flags & CU_STREAM_NON_BLOCKING ? flag::NonBlocking : 0, device, lock);
  return id;
}

}  // namespace

int32_t stream_id(Thread& thread, const void* handle, bool per_thread) {
  if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) return created_stream(thread, handle);
  if (handle) per_thread = handle == CU_STREAM_PER_THREAD;
  const arena::Vector<int32_t>& ids = per_thread ? thread.own_streams : thread.legacy_streams;
  const bool is_known = static_cast<size_t>(thread.device) < ids.size() && ids[thread.device] != kNone;
  return is_known ? ids[thread.device] : find_default_stream(thread, per_thread);
}

void set_stream(Event& event, Thread& thread, const void* handle, bool per_thread) {
  event.stream = stream_id(thread, handle, per_thread);
  event.stream_handle = handle ? const_cast<void*>(handle) : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

int32_t event_id(Thread& thread, const void* handle) {
  const Lock lock(Recorder::get().mutex());
  Ids& ids = state<Handles>(lock).events;
  if (const int32_t id = ids.find(handle); id != kNone) return id;
  const int32_t id = ids.renew(handle);
  introduce(thread, Op::EventCreate, id, handle, 0, thread.device, lock);
  return id;
}

int32_t graph_id(const void* handle) {
  const Lock lock(Recorder::get().mutex());
  Ids& ids = state<Handles>(lock).graphs;
  const int32_t id = ids.find(handle);
  return id != kNone ? id : ids.renew(handle);
}

int32_t new_stream_id(const void* handle) {
  const Lock lock(Recorder::get().mutex());
  state<Handles>(lock).announced.erase(handle);
  return state<Handles>(lock).streams.renew(handle);
}

int32_t new_event_id(const void* handle) {
  const Lock lock(Recorder::get().mutex());
  return state<Handles>(lock).events.renew(handle);
}

int32_t new_graph_id(const void* handle) {
  const Lock lock(Recorder::get().mutex());
  return state<Handles>(lock).graphs.renew(handle);
}

void announce_stream(const void* handle) {
  const Lock lock(Recorder::get().mutex());
  state<Handles>(lock).streams.by_handle.erase(handle);
  state<Handles>(lock).announced.insert(handle);
}

}  // namespace allotrace
