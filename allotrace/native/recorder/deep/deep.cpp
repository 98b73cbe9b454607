#include "deep.hpp"

#include <unistd.h>

#include <utility>

#include "parts.hpp"

namespace allotrace::deep {
namespace {

constexpr size_t kMaxScannedCopies = 16;  // of one batch
constexpr int kFinishMilliseconds = 2000;

std::atomic<bool> enabled{false};
thread_local OpenWatch open_watch;
thread_local Block last_from_cuda;

bool is_work(Op op) { return op == Op::Launch || op == Op::Copy || op == Op::Memset || op == Op::GraphLaunch; }

// Whether the call may wait for the device's work, or ask whether it is done.
bool may_wait(const Event& event) {
  if (event.op == Op::Copy || event.op == Op::Memset) {
    const bool has_pageable_side = event.memory == Memory::Pageable || event.source_memory == Memory::Pageable;
    return !(event.flags & flag::Async) || has_pageable_side || (is_host(event.memory) && is_host(event.source_memory));
  }
  return event.op == Op::Free || event.op == Op::StreamSync || event.op == Op::StreamQuery ||
         event.op == Op::EventSync || event.op == Op::EventQuery || event.op == Op::DeviceSync;
}

int device_of(uint64_t address) {
  int device = kNone;
  CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
  void* answer = &device;
  driver().cuPointerGetAttributes(1, &wanted, &answer, address);
  return device;
}

void add(Thread& thread, const Event& event, const Block& block, bool is_fresh) {
  // A new block may share a page with a guarded one, and the program may use it at once.
  if (block.memory == Memory::Pinned) release_guards(block.start, block.end);
  if (block.memory == Memory::Managed) note_managed_memory();
  state<Blocks>(Lock(Recorder::get().mutex())).add(block, event.pool);
  if (is_fresh) poison(thread, event, block);
}

void allocated(Thread& thread, const Event& event) {
  if (!event.address || !event.size) return;
  Block block{event.address, end_of(event.address, event.size), event.memory, device_of(event.address)};
  block.is_freed_synchronously = !(event.flags & (flag::Async | flag::Virtual));
  block.is_slab = event.within;
  // A captured allocation has no memory behind it until its graph runs.
  const bool is_captured = event.stream != kNone && !is_outside_capture(static_cast<CUstream>(event.stream_handle));
  block.is_usable = !(event.flags & (flag::Virtual | flag::External)) && !is_captured;
  block.stream = event.stream;
  add(thread, event, last_from_cuda = block, true);
  watch_host_frees(block);
}

void freeing(const Event& event) {
  const std::optional<Block> block = block_at(event.address);
  if (block && block->memory == Memory::Pinned) release_guards(event.address, block->end);
  // An empty range stands for the block that begins there.
  const uint64_t size = event.flags & flag::Virtual ? event.size : 0;
  state<Blocks>(Lock(Recorder::get().mutex())).remove(event.address, size, event.pool);
}

void before_work(Thread& thread, OpenCall& call) {
  const Event& first = call.events[0];
  const auto stream = static_cast<CUstream>(first.stream_handle);
  for (size_t i = 0; i < call.count; ++i) {
    const Event& work = call.events[i];
    for (uint64_t address : {work.address, work.source}) wait_for_poison(work, address);
    for (const PointerWord& pointer : work.pointers) wait_for_poison(work, pointer.address);
  }
  if (!is_outside_capture(stream)) return;
  if (Device* device = first.op == Op::GraphLaunch ? Device::current() : nullptr) {
    for (CUevent poisoned : device->stream_events()) driver().cuStreamWaitEvent(stream, poisoned, 0);
  }
  if (first.op == Op::Launch) follow_structures(thread, first);
  for (size_t i = 0; first.op == Op::Copy && i < std::min(call.count, kMaxScannedCopies); ++i) {
    look_for_poison(thread, call.events[i]);
  }
  begin_watch(thread, call, open_watch);
}

}  // namespace

void set_enabled(bool on) {
  enabled = on;
  if (on) Recorder::get().note("deep", "1");
}

bool is_enabled() { return enabled.load(std::memory_order_relaxed); }

void before_call(Thread& thread, OpenCall& call) {
  const RelaxedCapture relaxed;
  const Event& first = call.events[0];
  if (may_wait(first)) end_holds();
  if (first.op == Op::DeviceReset) {
    release_guards();
    state<Blocks>(Lock(Recorder::get().mutex())).remove(0, UINT64_MAX, false);
  }
  if (first.op == Op::Free) freeing(first);
  if (first.op == Op::Share) wait_for_poison(first, first.address);
  if (is_work(first.op)) before_work(thread, call);
}

void after_call(Thread& thread, OpenCall& call, int result) {
  const RelaxedCapture relaxed;
  const Event& first = call.events[0];
  end_watch(thread, first, open_watch, !result);
  // After a device fault no stream reaches its gate.
  if (result >= CUDA_ERROR_ILLEGAL_ADDRESS || result == CUDA_ERROR_ECC_UNCORRECTABLE) release_guards();
  if (!result && first.op == Op::Alloc) allocated(thread, first);
  if (!result && first.op == Op::Copy && is_outside_capture(static_cast<CUstream>(first.stream_handle))) {
    for (size_t i = 0; i < call.count; ++i) {
      for (const PointerWord& carried : call.events[i].pointers) wait_for_poison(first, carried.address);
      guard(call.events[i]);
    }
  }
  Device::collect(thread);
  // Flush at each device sync, since undelivered records are lost when a context is destroyed.
  collect_counters(thread, first.op == Op::DeviceSync);
}

void pool_allocated(Thread& thread, const Event& event) {
  if (!event.address || !event.size) return;
  const RelaxedCapture relaxed;
  Block block{event.address, end_of(event.address, event.size), event.memory, event.device};
  if (const std::optional<Block> slab = block_at(event.address))
    block.is_freed_synchronously = slab->is_freed_synchronously, block.device = slab->device;
  block.stream = event.stream;
  // A resource that only passes requests on gives a block that every stream may use at once, and that is filled.
  const Block fresh = std::exchange(last_from_cuda, {});
  const bool is_forwarded = fresh.start == block.start && fresh.end == block.end;
  block.is_usable = !is_forwarded || fresh.is_usable;
  add(thread, event, block, !is_forwarded);
}

void pool_freeing(const Event& event) {
  const RelaxedCapture relaxed;
  // A block that is freed on another stream, unused, may go to a new owner there before its poison has landed.
  if (event.stream != kNone) wait_for_poison(event, event.address);
  freeing(event);
}

void finish() {
  if (!is_enabled()) return;
  release_guards();
  hook([](Thread& thread) {
    for (int waited = 0; Device::collect(thread, true) && waited < kFinishMilliseconds; ++waited) usleep(1000);
    collect_counters(thread, true);
  });
  enabled = false;
}

}  // namespace allotrace::deep
