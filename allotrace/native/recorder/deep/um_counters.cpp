// Unified memory's page faults and migrations, from CUPTI's counters. They reach us in batches, well after they happen.
#include <cupti.h>

#include <cstdlib>

#include "deep.hpp"
#include "parts.hpp"
#include "recorder/cuda/cupti.hpp"

namespace allotrace::deep {
namespace {

using Record = CUpti_ActivityUnifiedMemoryCounter3;
constexpr size_t kBufferBytes = 1 << 20;
constexpr int kMaxTries = 8;

#define CUPTI(name) reinterpret_cast<decltype(&name)>(cupti_function(#name))

struct Counters {
  std::atomic<int> tries{0}, refusal{0};
  std::atomic<bool> is_on{false}, has_records{false}, is_wanted{false};
  std::mutex mutex;
  std::vector<Record> records;
};

Counters& counters() {
  static Counters* const kept = new Counters;
  return *kept;
}

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *size = *buffer ? kBufferBytes : 0;
  *max_records = 0;
}

// On CUPTI's thread, or inside our own flush.
void CUPTIAPI take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  static const auto next = CUPTI(cuptiActivityGetNextRecord);
  for (CUpti_Activity* record = nullptr; next(buffer, filled, &record) == CUPTI_SUCCESS;) {
    if (record->kind != CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER) continue;
    const std::lock_guard lock(counters().mutex);
    counters().records.push_back(*reinterpret_cast<Record*>(record));
    counters().has_records = true;
  }
  std::free(buffer);
}

CUptiResult switch_on() {
  const auto configure = CUPTI(cuptiActivityConfigureUnifiedMemoryCounter);
  const auto register_buffers = CUPTI(cuptiActivityRegisterCallbacks);
  const auto enable = CUPTI(cuptiActivityEnable);
  if (!configure || !register_buffers || !enable) return CUPTI_ERROR_NOT_SUPPORTED;
  std::vector<CUpti_ActivityUnifiedMemoryCounterConfig> wanted;
  for (auto kind : {CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD,
                    CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH,
                    CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOD,
                    CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_CPU_PAGE_FAULT_COUNT,
                    CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_GPU_PAGE_FAULT}) {
    wanted.push_back({CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_SCOPE_PROCESS_ALL_DEVICES, kind, 0, 1});
  }
  CUptiResult result = configure(wanted.data(), wanted.size());
  if (result == CUPTI_SUCCESS) result = register_buffers(give_buffer, take_buffer);
  return result == CUPTI_SUCCESS ? enable(CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER) : result;
}

void write(Thread& thread, const Record& record, int64_t age) {
  const bool is_cpus = record.counterKind == CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_CPU_PAGE_FAULT_COUNT;
  const bool is_gpus = record.counterKind == CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_GPU_PAGE_FAULT;
  const bool to_host = record.counterKind == CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH;
  Event event;
  init_event(event, thread, is_cpus || is_gpus ? Op::PageFault : Op::Migration);
  event.address = record.address, event.memory = Memory::Managed;
  event.result = event.within = 0;
  event.device = is_cpus ? kNone : (is_gpus || to_host ? record.srcId : record.dstId) % 1024;
  event.size = event.op == Op::Migration ? record.value : 0;
  event.value = is_cpus ? 1 : is_gpus ? record.value : to_host ? kNone : event.device;
  const Lock lock(Recorder::get().mutex());
  if (thread.epoch != Recorder::get().epoch()) return;
  Recorder::get().write(event, lock);
  event.source = std::max<int64_t>(0, event.time - age);
  Recorder::get().write(event, lock);
}

}  // namespace

void try_counters() {
  Counters& c = counters();
  if (!is_enabled() || c.is_on || c.tries >= kMaxTries || ++c.tries > kMaxTries) return;
  c.is_on = (c.refusal = switch_on()) == CUPTI_SUCCESS;
}

void note_managed_memory() {
  if (counters().is_wanted.exchange(true) || counters().is_on) return;
  Recorder::get().notice("CUPTI offers no unified-memory counters here (error " + std::to_string(counters().refusal) +
                         "), so page faults and migrations are not recorded.");
}

void collect_counters(Thread& thread, bool flush) {
  Counters& c = counters();
  if (!c.is_on || !c.is_wanted) return;
  if (flush) CUPTI(cuptiActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  if (!c.has_records.exchange(false)) return;
  uint64_t now = 0;
  for (const Record& record : (std::lock_guard(c.mutex), std::exchange(c.records, {}))) {
    CUPTI(cuptiGetTimestamp)(&now);
    write(thread, record, now > record.start ? now - record.start : 0);
  }
}

}  // namespace allotrace::deep
