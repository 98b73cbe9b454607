#include "queue.hpp"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace allotrace::kernels {
namespace {

constexpr uint64_t kRingBytes = 32 << 20;
constexpr size_t kMaxScratches = 16;
constexpr size_t kMaxBlocks = 1 << 15;
constexpr uint64_t kMaxCtas = 256, kItemsPerThread = 8;
constexpr Nanoseconds kLongestWait = 2 * kSecond;

// With too many blocks to copy for each launch, none is listed, and all that a kernel was not given is one gap.
std::vector<uint64_t> live_bounds() {
  const Lock lock(Recorder::get().mutex());
  const std::vector<uint64_t>& bounds = state<LiveBlocks>(lock).bounds();
  return bounds.size() > 2 * kMaxBlocks ? std::vector<uint64_t>() : bounds;
}

}  // namespace

bool Queue::set_up() {
  const Driver& d = driver();
  CUmodule module;
  CUdeviceptr hints;
  if (d.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING) || load_own_module(&module, kHelpers) ||
      d.cuModuleGetFunction(&before_, module, "before_launch") ||
      d.cuModuleGetFunction(&after_, module, "after_launch") || d.cuMemAlloc_v2(&hints, kHints * sizeof *hints_)) {
    return false;
  }
  const MappedMemory ring = map_to_device(kRingBytes);
  if (!ring) return false;
  ring_ = ring.on_host, ring_on_device_ = ring.on_device;
  hints_ = reinterpret_cast<uint64_t*>(hints);  // any value is a harmless hint
  return true;
}

Queue* Queue::current() {
  return PerContext<Queue>::current("kernels mode cannot set itself up on a device, so no kernel is watched there.");
}

bool Queue::collect_all() {
  bool awaits = false;
  PerContext<Queue>::for_each([&](Queue& queue) { awaits |= queue.collect(); });
  return awaits;
}

void Queue::give_up_all() {
  PerContext<Queue>::for_each([](Queue& queue) {
    const std::lock_guard lock(queue.mutex_);
    for (Entry& entry : queue.entries_) {
      if (entry.state != Entry::State::Awaited || std::exchange(entry.is_reported, true)) continue;
      if (entry.watched.epoch == Recorder::get().epoch()) write_footprints(entry.watched, false);
    }
  });
}

bool Queue::collect() {
  const std::lock_guard lock(mutex_);
  bool awaits = false;
  for (Entry& entry : entries_) {
    if (entry.state != Entry::State::Awaited) continue;
    const Watched& watched = entry.watched;
    const Answer& answer = watched.answer();
    if (!__atomic_load_n(&answer.is_done, __ATOMIC_ACQUIRE)) {
      awaits |= !entry.is_reported;
      if (size_t(entry.scratch->users) == entries_.size()) break;  // all the others are behind it
      continue;
    }
    const Charged charged;
    if (!entry.is_reported && watched.epoch == Recorder::get().epoch()) write_footprints(watched, true);
    settle(*watched.history, watched.expected_cost, answer.ended - answer.began);
    entry.state = Entry::State::Read, --entry.scratch->users, is_stuck_ = false;
  }
  while (!entries_.empty() && entries_.front().state == Entry::State::Read) entries_.pop_front();
  return awaits;
}

char* Queue::room_on_host(uint64_t bytes) const {
  if (entries_.empty()) return ring_;
  char *const oldest = entries_.front().watched.host, *const next = entries_.back().watched.host +
                                                                    entries_.back().watched.sizes.on_host;
  if (next <= oldest) return next + bytes <= oldest ? next : nullptr;
  return next + bytes <= ring_ + kRingBytes ? next : ring_ + bytes <= oldest ? ring_ : nullptr;
}

Queue::Scratch* Queue::scratch_for(int32_t stream) {
  Scratch* idle = nullptr;
  for (Scratch& scratch : scratches_) {
    if (scratch.stream == stream && !scratch.is_open) return &scratch;
    if (!scratch.users) idle = &scratch;
  }
  CUdeviceptr memory;
  if (idle || scratches_.size() == kMaxScratches || driver().cuMemAlloc_v2(&memory, kScratchBytes)) return idle;
  return &scratches_.emplace_back(Scratch{reinterpret_cast<char*>(memory)});
}

Queue::Entry* Queue::admit(Watched& watched, const Event& launch) {
  const std::lock_guard lock(mutex_);
  Scratch* scratch = (watched.host = room_on_host(watched.sizes.on_host)) ? scratch_for(launch.stream) : nullptr;
  if (!scratch) return nullptr;
  scratch->stream = launch.stream, scratch->is_open = true, ++scratch->users;
  return &entries_.emplace_back(Entry{std::move(watched), static_cast<CUstream>(launch.stream_handle), scratch});
}

Queue::Entry* Queue::begin(Watched watched, const Event& event) {
  const std::vector<uint64_t> bounds = live_bounds();
  watched.sizes = sizes_for(*watched.nodes, bounds.size());
  if (watched.sizes.on_device > kScratchBytes / 2 || watched.sizes.watches > 1 << (64 - kMaskShift)) return nullptr;
  Entry* entry;
  // The device may be waiting for this thread, so we wait only so long, and then not again until it has moved on.
  for (const Nanoseconds deadline = now() + kLongestWait; !(entry = admit(watched, event)); sched_yield()) {
    if (is_stuck_ || (is_stuck_ = now() > deadline)) return nullptr;
    collect();
  }
  const Charged charged;
  Watched& kept = entry->watched;
  write_plan(kept, bounds, ring_on_device_ + (kept.host - ring_), entry->scratch->memory, hints_);
  // A read of the host's memory is slow, so each thread makes few.
  if (launch(before_, *entry, kept.sizes.plan / 2 + kept.run.zeroed_bytes / 16)) return entry;
  const std::lock_guard lock(mutex_);
  entry->state = Entry::State::Read, entry->scratch->is_open = false, --entry->scratch->users;
  return nullptr;
}

void Queue::end(Entry& entry, bool is_launched) {
  const Charged charged;
  // If this fails the device has faulted, and the entry is given up with the others.
  launch(after_, entry, entry.watched.run.cell_count);
  const std::lock_guard lock(mutex_);
  entry.state = Entry::State::Awaited, entry.scratch->is_open = false, entry.is_reported = !is_launched;
}

bool Queue::launch(CUfunction helper, Entry& entry, uint64_t items) const {
  void* arguments[] = {&entry.watched.run};
  const unsigned ctas = std::min(items / (kThreads * kItemsPerThread) + 1, kMaxCtas);
  return !driver().cuLaunchKernel(helper, ctas, 1, 1, kThreads, 1, 1, 0, entry.stream, arguments, nullptr);
}

}  // namespace allotrace::kernels
