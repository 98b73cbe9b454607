// The adaptor for PyTorch's caching allocator, which has two hooks.
//
// A trace tracker tells the most, but its entries have a private layout. The reports to PyTorch's profiler are public
// functions, but give rounded sizes and no reclaims. We begin with the reports, and go over to the tracker as soon as
// one of its entries says what the report of the same allocation says. An allocation of our own would serve as well,
// but would make a context on a device that the program may never use.
#include <dlfcn.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "pools.hpp"
#include "recorder/cuda/cupti.hpp"
#include "recorder/cuda/memory_map.hpp"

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
  uint64_t mempool[2];  // before 2.8, a clock's reading and whatever follows the entry
};

struct Device {
  int8_t type, index;
};

struct Stream {
  Device device;
  int64_t id;
};

// Allocations that may disagree before the tracker is given up: one on a stream that is not current does.
constexpr int kTrials = 16;

Name allocate_name("torch allocate"), free_name("torch free"), reclaim_name("torch reclaim");
Name segment_name("torch segment");
int16_t device_pool;

std::atomic<bool> tracker_is_trusted{false}, has_pool_ids{false};
std::atomic<int> trials_left{0};
thread_local std::vector<TraceEntry> untested;  // this thread's entries since its last report
std::atomic<int> threads_with_untested{0};      // spares most events the lookup of that

ALLOTRACE_COLD std::vector<TraceEntry> take_untested() {
  threads_with_untested -= !untested.empty();
  return std::exchange(untested, {});
}

ALLOTRACE_COLD void keep_for_trial(const TraceEntry& entry) {
  threads_with_untested += untested.empty();
  untested.push_back(entry);
}

bool has_untested() { return threads_with_untested.load(std::memory_order_relaxed) && !untested.empty(); }

struct {
  void (*report)(void* address, int64_t size, size_t allocated, size_t reserved, Device);
  void (*report_failure)(int64_t size, size_t allocated, size_t reserved, Device);
  Stream (*current_stream)(int8_t device);
  const void* (*handle_of)(const Stream*);
} c10;

// Graphs' pools -------------------------------------------------------------------------------------------------------

// A private pool is a graph's once something has been allocated from it during a capture. Any other is the program's
// own, and is used like the default pool. Where entries name no pool, the same is told for each slab.
struct GraphMemory {
  std::set<std::pair<uint64_t, uint64_t>> pools;
  std::map<uint64_t, uint64_t> slabs;  // end to start
};
std::atomic<bool> has_graph_slabs{false};

bool is_capturing(const void* stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return stream && find_driver() && !driver().cuStreamIsCapturing(CUstream(stream), &status) && status;
}

bool is_private(const TraceEntry& entry) { return has_pool_ids && (entry.mempool[0] || entry.mempool[1]); }

// For an entry that names a private pool, or can name none.
ALLOTRACE_APART bool is_in_graph_pool(const TraceEntry& entry) {
  const bool is_captured = entry.action == TraceEntry::Alloc && is_capturing(entry.stream);
  if (has_pool_ids) {
    const Lock lock(Recorder::get().mutex());
    auto& pools = state<GraphMemory>(lock).pools;
    if (is_captured) pools.emplace(entry.mempool[0], entry.mempool[1]);
    // A recording that began late may have missed the capture.
    return pools.count({entry.mempool[0], entry.mempool[1]}) || Recorder::get().is_late();
  }
  if (!is_captured && !has_graph_slabs) return false;
  uint64_t start = entry.address;
  const uint64_t end = is_captured ? std::max(ask_driver(entry.address, &start).end, entry.address + entry.size) : 0;
  const Lock lock(Recorder::get().mutex());
  auto& slabs = state<GraphMemory>(lock).slabs;
  if (is_captured) slabs[end] = start, has_graph_slabs = true;
  const auto found = slabs.upper_bound(entry.address);
  return found != slabs.end() && found->second <= entry.address;
}

void forget_slab(const TraceEntry& entry) {
  const Lock lock(Recorder::get().mutex());
  auto& slabs = state<GraphMemory>(lock).slabs;
  slabs.erase(slabs.upper_bound(entry.address), slabs.upper_bound(entry.address + entry.size));
}

PoolCall call_of(const TraceEntry& entry, Name& name, uint32_t flags = 0) {
  if ((!has_pool_ids || is_private(entry)) && is_in_graph_pool(entry)) flags |= flag::GraphPool;
  return {device_pool, name, entry.address, entry.size, entry.stream, Memory::Device, flags, entry.device};
}

ALLOTRACE_APART void log_private_request(Thread& thread, const TraceEntry& entry, PoolCall call, int result) {
  const std::string id = "(" + std::to_string(entry.mempool[0]) + ", " + std::to_string(entry.mempool[1]) + ")";
  call.label = id;
  log_pool_alloc(thread, call, result);
}

void log_request(Thread& thread, const TraceEntry& entry) {
  PoolCall call = call_of(entry, allocate_name);
  const int result = entry.action == TraceEntry::Oom ? CUDA_ERROR_OUT_OF_MEMORY : 0;
  if (result) call.address = 0;
  is_private(entry) ? log_private_request(thread, entry, call, result) : log_pool_alloc(thread, call, result);
}

// The tracker ---------------------------------------------------------------------------------------------------------

// Without CUPTI, these entries are all that we learn of the slabs.
ALLOTRACE_COLD void log_segment(Thread& thread, const TraceEntry& entry) {
  const bool is_virtual = entry.action == TraceEntry::SegmentMap || entry.action == TraceEntry::SegmentUnmap;
  const bool grows = entry.action == TraceEntry::SegmentAlloc || entry.action == TraceEntry::SegmentMap;
  if (!grows && has_graph_slabs) forget_slab(entry);
  if (is_subscribed()) return;
  const PoolCall call{
      0, segment_name, entry.address, entry.size, {}, Memory::Device, is_virtual ? flag::Virtual : 0, entry.device};
  const Within within(device_pool);
  grows ? log_pool_alloc(thread, call) : log_pool_event(thread, Op::Free, call);
}

// Runs under the allocator's lock.
void track(Thread& thread, const TraceEntry& entry) {
  Event& last_free = thread.torch_free;
  // A block with no recorded streams is completed straight after it is freed, and needs no second event.
  if (entry.action == TraceEntry::FreeCompleted && last_free.place.chunk && last_free.address == entry.address) {
    return Recorder::get().clear_flag(last_free, flag::Deferred, thread.epoch);
  }
  last_free.place.clear();
  if (entry.action == TraceEntry::Alloc || entry.action == TraceEntry::Oom) {
    log_request(thread, entry);
  } else if (entry.action == TraceEntry::FreeRequested) {
    log_pool_event(thread, last_free, Op::Free, call_of(entry, free_name, flag::Deferred));
  } else if (entry.action == TraceEntry::FreeCompleted) {
    log_pool_event(thread, Op::Reclaim, call_of(entry, reclaim_name));
  } else if (entry.action < TraceEntry::Snapshot) {
    log_segment(thread, entry);
  }
}

ALLOTRACE_HOT void on_entry(const TraceEntry& entry) {
  hook([&](Thread& thread) {
    if (tracker_is_trusted) {
      if (has_untested()) take_untested();
      track(thread, entry);
    } else if (trials_left > 0) {
      keep_for_trial(entry);
    }
  });
}

// The reports ---------------------------------------------------------------------------------------------------------

// What the reports leave out of a free: the stream of each block, and which blocks the allocator still holds back.
struct Reported {
  std::unordered_map<uint64_t, const void*> streams;
  std::map<uint64_t, TraceEntry> deferred;  // by address
};

bool agrees(const TraceEntry& entry, const TraceEntry& report) {
  const bool is_same_block = entry.action == TraceEntry::Oom || entry.address == report.address;
  return entry.action == report.action && is_same_block && entry.device == report.device &&
         entry.stream == report.stream && entry.size && entry.size <= report.size;
}

// If the tracker described this request as its report does, logs it from the tracker's entries.
bool passes_trial(Thread& thread, const TraceEntry& report) {
  const std::vector<TraceEntry> entries = take_untested();
  if (entries.empty() || !agrees(entries.back(), report)) {
    if (!tracker_is_trusted && trials_left.load() >= 0 && trials_left-- == 0) {
      Recorder::get().notice(
          "this PyTorch is recorded through its reports to the profiler, so the sizes of its tensors are rounded up.");
    }
    return false;
  }
  has_pool_ids = !((entries.back().mempool[0] | entries.back().mempool[1]) >> 32);
  tracker_is_trusted = true;
  for (const TraceEntry& entry : entries) track(thread, entry);
  return true;
}

// The allocator gives out a block that it held back only after it has reclaimed it.
void reclaim_under(Thread& thread, const TraceEntry& tenant) {
  std::vector<TraceEntry> reclaimed;
  {
    const Lock lock(Recorder::get().mutex());
    auto& deferred = state<Reported>(lock).deferred;
    for (auto after = deferred.lower_bound(tenant.address + tenant.size); after != deferred.begin();) {
      const auto block = std::prev(after);
      if (block->first + block->second.size <= tenant.address) break;
      reclaimed.push_back(deferred.extract(block).mapped());
    }
    state<Reported>(lock).streams[tenant.address] = tenant.stream;
  }
  for (const TraceEntry& block : reclaimed) log_pool_event(thread, Op::Reclaim, call_of(block, reclaim_name));
}

ALLOTRACE_APART void reported_request(Thread& thread, TraceEntry entry) {
  take_allocators_record();
  const Stream stream = c10.current_stream(entry.device);
  entry.stream = c10.handle_of(&stream);
  if (passes_trial(thread, entry)) return;
  if (entry.action == TraceEntry::Alloc) reclaim_under(thread, entry);
  log_request(thread, entry);
}

// The report comes after the events that the allocator records for the block's other streams.
ALLOTRACE_APART void reported_free(Thread& thread, TraceEntry entry) {
  take_untested();
  const bool is_deferred = take_allocators_record();
  {
    const Lock lock(Recorder::get().mutex());
    Reported& reported = state<Reported>(lock);
    const auto known = reported.streams.extract(entry.address);
    if (!known) return;  // older than the recording
    entry.stream = known.mapped();
    if (is_deferred) reported.deferred[entry.address] = entry;
  }
  log_pool_event(thread, Op::Free, call_of(entry, free_name, is_deferred ? flag::Deferred : 0));
}

// Once the tracker is trusted, it has logged whatever is reported, unless another thread's trial passed in between.
bool needs_report() { return !tracker_is_trusted.load(std::memory_order_relaxed) || has_untested(); }

ALLOTRACE_HOT void on_report(void* address, int64_t size, size_t allocated, size_t reserved, Device device) {
  if (needs_report() && size) {
    const int action = size > 0 ? TraceEntry::Alloc : TraceEntry::FreeRequested;
    const TraceEntry entry{action, device.index, uint64_t(address), {}, nullptr, uint64_t(std::abs(size)), {}};
    hook([&](Thread& thread) { (size > 0 ? reported_request : reported_free)(thread, entry); });
  }
  c10.report(address, size, allocated, reserved, device);
}

void on_failure_report(int64_t size, size_t allocated, size_t reserved, Device device) {
  if (needs_report()) {
    const TraceEntry entry{TraceEntry::Oom, device.index, 0, {}, nullptr, uint64_t(size), {}};
    hook([&](Thread& thread) { reported_request(thread, entry); });
  }
  c10.report_failure(size, allocated, reserved, device);
}

}  // namespace

// `names` are the symbols of the four functions in `c10`. `attach` is the native allocator's
// attachAllocatorTraceTracker, or null if it was not found. Neither hook can be taken off again.
ALLOTRACE_EXPORT int allotrace_watch_torch(void** allocator,
                                           void (*attach)(void*, std::function<void(const TraceEntry&)>),
                                           const char* const* names) {
  const auto module = module_at(reinterpret_cast<uintptr_t>(allocator));
  void* const library = module ? module->pin() : nullptr;
  if (!library) return 0;
  const auto find = [&](auto& function, const char* name) {
    return function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
  };
  const auto reports = import_slots(*module, names[0]);
  if (reports.empty() || !find(c10.report, names[0]) || !find(c10.report_failure, names[1]) ||
      !find(c10.current_stream, names[2]) || !find(c10.handle_of, names[3])) {
    return 0;
  }
  device_pool = Recorder::get().pool("torch", "device");
  set_allocator_code(module->whole, device_pool);
  if (attach) trials_left = kTrials, attach(*allocator, [](const TraceEntry& entry) { on_entry(entry); });
  for (uintptr_t* slot : import_slots(*module, names[1])) patch(*module, slot, uintptr_t(&on_failure_report));
  return std::all_of(reports.begin(), reports.end(),
                     [&](uintptr_t* slot) { return patch(*module, slot, uintptr_t(&on_report)); });
}

}  // namespace allotrace
