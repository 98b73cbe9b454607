// The adaptors for PyTorch's caching allocators. hooks/adaptors/torch.py checks the version before any of this runs,
// because the structs below repeat the layout of PyTorch's own.
#include <functional>

#include "pools.hpp"
#include "recorder/cuda/cupti.hpp"

namespace allotrace {
namespace {

// The start of c10's TraceEntry.
struct TraceEntry {
  enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Snapshot,
    Oom
  };
  int action;
  int8_t device;
  uint64_t address;
  void* context[2];
  const void* stream;
  uint64_t size;
  uint64_t mempool[2];
};

Name allocate_name("torch allocate"), free_name("torch free"), reclaim_name("torch reclaim");
Name segment_name("torch segment");
int16_t device_pool, pinned_pool;

// Without CUPTI, these entries are all that we learn of the slabs.
void log_segment(Thread& thread, const TraceEntry& entry) {
  const bool is_virtual = entry.action == TraceEntry::SegmentMap || entry.action == TraceEntry::SegmentUnmap;
  const PoolCall call{
      0, segment_name, entry.address, entry.size, {}, Memory::Device, is_virtual ? flag::Virtual : 0, entry.device};
  const Within within(device_pool);
  const bool grows = entry.action == TraceEntry::SegmentAlloc || entry.action == TraceEntry::SegmentMap;
  grows ? log_pool_alloc(thread, call) : log_pool_event(thread, Op::Free, call);
}

// Runs under the allocator's lock.
void track(Thread& thread, const TraceEntry& entry) {
  const auto call = [&](Name& name, uint32_t flags = 0) {
    if (entry.mempool[0] || entry.mempool[1]) flags |= flag::GraphPool;
    return PoolCall{device_pool, name, entry.address, entry.size, entry.stream, Memory::Device, flags, entry.device};
  };
  Event& last_free = thread.torch_free;
  // A block with no recorded streams is completed straight after it is freed, and needs no second event.
  if (entry.action == TraceEntry::FreeCompleted && last_free.place.chunk && last_free.address == entry.address) {
    return Recorder::get().clear_flag(last_free, flag::Deferred);
  }
  last_free.place = {};
  if (entry.action == TraceEntry::Alloc) {
    log_pool_alloc(thread, call(allocate_name));
  } else if (entry.action == TraceEntry::FreeRequested) {
    log_pool_event(thread, last_free, Op::Free, call(free_name, flag::Deferred));
  } else if (entry.action == TraceEntry::FreeCompleted) {
    log_pool_event(thread, Op::Reclaim, call(reclaim_name));
  } else if (entry.action == TraceEntry::Oom) {
    PoolCall failed = call(allocate_name);
    failed.address = 0;
    log_pool_alloc(thread, failed, 2);
  } else if (entry.action < TraceEntry::Snapshot && !is_subscribed()) {
    log_segment(thread, entry);
  }
}

// c10::DataPtr. Having a destructor, it is returned the way the real one is.
struct DataPtr {
  void* data;
  std::unique_ptr<void, void (*)(void*)> context;
  int8_t device[2];
};

using HostAllocate = DataPtr (*)(void* allocator, size_t size);
constexpr size_t kAllocateSlot = 2;  // after the two destructors

HostAllocate host_allocate;
std::atomic<void (*)(void*)> host_delete;

// A deleter gets only its context pointer, so each block's address and size are kept here.
struct PinnedBlocks : std::unordered_map<void*, std::pair<uint64_t, uint64_t>> {};

void delete_pinned(void* context) {
  if (!Recorder::get().is_on()) return host_delete.load()(context);
  const Epoch epoch = Recorder::get().epoch();
  Event event;
  hook([&](Thread& thread) {
    const auto block = state<PinnedBlocks>(Lock(Recorder::get().mutex())).extract(context);
    if (!block) return;
    const auto [address, size] = block.mapped();
    begin_pool_event(thread, event, Op::Free, {pinned_pool, free_name, address, size, {}});
  });
  const Within within(pinned_pool);
  host_delete.load()(context);
  Recorder::get().finish(event, 0, epoch);
}

DataPtr allocate_pinned(void* allocator, size_t size) {
  if (!size || !Recorder::get().is_on()) return host_allocate(allocator, size);
  const auto log = [&](const void* block, int result) {
    const PoolCall call{pinned_pool, allocate_name, reinterpret_cast<uint64_t>(block), size, {}, Memory::Pinned};
    hook([&](Thread& thread) { log_pool_alloc(thread, call, result); });
  };
  try {
    DataPtr block = (Within(pinned_pool), host_allocate(allocator, size));
    hook([&](Thread&) {
      const Lock lock(Recorder::get().mutex());
      state<PinnedBlocks>(lock)[block.context.get()] = {reinterpret_cast<uint64_t>(block.data), size};
      host_delete = std::exchange(block.context.get_deleter(), delete_pinned);
    });
    log(block.data, 0);
    return block;
  } catch (...) {
    log(nullptr, 2);
    throw;
  }
}

}  // namespace

// `attach` is the native allocator's attachAllocatorTraceTracker. A tracker cannot be taken off again.
ALLOTRACE_EXPORT int allotrace_watch_torch(void* allocator,
                                           void (*attach)(void*, std::function<void(const TraceEntry&)>)) {
  const auto module = module_at(reinterpret_cast<uintptr_t>(attach));
  if (!module) return 0;
  device_pool = Recorder::get().pool("torch", "device");
  set_allocator_code(module->whole, device_pool);
  attach(allocator, [](const TraceEntry& entry) { hook([&](Thread& thread) { track(thread, entry); }); });
  return 1;
}

ALLOTRACE_EXPORT int allotrace_watch_torch_pinned(uintptr_t** allocator) {
  uintptr_t* const slot = *allocator + kAllocateSlot;
  const auto module = module_at(reinterpret_cast<uintptr_t>(slot));
  if (!module || host_allocate) return 0;
  pinned_pool = Recorder::get().pool("torch", "pinned");
  host_allocate = reinterpret_cast<HostAllocate>(*slot);
  return patch(*module, slot, reinterpret_cast<uintptr_t>(&allocate_pinned));
}

}  // namespace allotrace
