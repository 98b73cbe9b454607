// Sees the host touch pinned memory while a copy may be using it, by protecting its pages. The device's own transfers
// do not go through the page table. The trace's order then says whether the host had waited.
//
// A system call on a protected page fails instead of faulting, so no correct program may ever meet one. Hence a page is
// protected only if it holds no other bytes, and a gate follows the copy on its stream, which a thread of ours opens
// once it has lifted the protection. Whatever tells the host that the copy is done (a sync, an event, a host function,
// a flag that a kernel sets) comes after that gate.
//
// A short copy would be over before the racing access, so the gate is also held for a while after the call. The hold
// halves with each copy from one call site, which bounds what it costs a loop.
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "parts.hpp"
#include "recorder/os/sigsegv.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace::deep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxRecent = 256;
constexpr std::chrono::microseconds kFirstHold{50'000}, kPollInterval{50};

struct Guard {
  Span bytes, pages;
  bool is_download;
  Gate gate;
  Clock::time_point held_until;
  bool is_armed = true;  // one that has fired is kept, for other threads that faulted at the same moment

  bool overlaps(uint64_t start, uint64_t end) const { return pages.start < end && start < pages.end; }
};

// Nothing that touches pinned memory runs under this lock, so a fault never finds its own thread holding it. Nor does
// any CUDA call, which might wait for a gate.
struct Guards {
  std::mutex mutex;
  std::condition_variable added;
  std::vector<Guard> all;
  std::deque<Span> recent;  // released, though a thread may have faulted on one and not yet reached our handler
};

// How often the hold has been halved, by a hash of the copy's stack.
struct Halvings : std::array<uint8_t, 1 << 14> {};

Guards& guards() {
  static Guards* const kept = new Guards;
  return *kept;
}

bool protect(const Span& pages, int protection) {
  return mprotect(reinterpret_cast<void*>(pages.start), pages.end - pages.start, protection) == 0;
}

void disarm(Guard& guard) {
  if (std::exchange(guard.is_armed, false)) protect(guard.pages, PROT_READ | PROT_WRITE);
}

template <class Test>
void release_if(Test test) {
  Guards& g = guards();
  const std::lock_guard lock(g.mutex);
  const auto released = [&](Guard& guard) {
    if (!test(guard)) return false;
    disarm(guard);
    guard.gate.open();
    if (g.recent.size() == kMaxRecent) g.recent.pop_front();
    g.recent.push_back(guard.pages);
    return true;
  };
  g.all.erase(std::remove_if(g.all.begin(), g.all.end(), released), g.all.end());
}

void release_finished() {
  const Clock::time_point now = Clock::now();
  release_if([&](const Guard& guard) { return guard.held_until <= now && guard.gate.is_reached(); });
}

[[noreturn]] void open_gates() {
  pthread_setname_np(pthread_self(), "allotrace");
  for (;;) {
    {
      std::unique_lock lock(guards().mutex);
      guards().added.wait(lock, [] { return !guards().all.empty(); });
    }
    std::this_thread::sleep_for(kPollInterval);
    release_finished();
  }
}

// The gates are the parent's to open.
void unprotect_in_child() {
  std::for_each(guards().all.begin(), guards().all.end(), disarm);
  guards().all.clear();
  guards().mutex.unlock();
}

// Registered at load, before the recorder's own, so that a fork takes the two locks in the order that a fault does.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { guards().mutex.lock(); }, [] { guards().mutex.unlock(); }, unprotect_in_child);

bool start_gate_thread() {
  // The thread inherits this mask, and so takes none of the program's signals.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const bool started = !pthread_create(&thread, nullptr, [](void*) -> void* { open_gates(); }, nullptr);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (!started) Recorder::get().notice("deep recording cannot start a thread, so the host's accesses are not seen.");
  return started;
}

Clock::duration next_hold(int32_t stack) {
  const Lock lock(Recorder::get().mutex());
  Halvings& sites = state<Halvings>(lock);
  uint8_t& halvings = sites[mix(0, stack) % sites.size()];
  const auto hold = kFirstHold / (1 << halvings);
  if (hold.count()) ++halvings;
  return hold;
}

bool on_fault(const Fault& fault) {
  bool is_ours = false, is_in_copy = false, writes = fault.writes;
  {
    const std::lock_guard lock(guards().mutex);
    for (Guard& guard : guards().all) {
      if (!guard.pages.holds(fault.address)) continue;
      is_ours = true;
      is_in_copy |= guard.bytes.holds(fault.address);
      writes |= !guard.is_download;
      disarm(guard);
    }
    // A second fault in the same place is the program's own.
    thread_local uintptr_t retried = 0;
    const auto holds = [&](const Span& pages) { return pages.holds(fault.address); };
    is_ours |= std::any_of(guards().recent.begin(), guards().recent.end(), holds) &&
               std::exchange(retried, fault.address) != fault.address;
  }
  if (!is_in_copy) return is_ours;
  hook([&](Thread& thread) {
    if (thread.depth || fault.is_in_driver()) return;
    Event event;
    init_event(event, thread, writes ? Op::HostWrite : Op::HostRead);
    event.address = fault.address, event.size = 1, event.memory = Memory::Pinned, event.result = 0;
    event.stack = capture_stack(thread, Native::Always);
    Recorder::get().write(event, thread.epoch);
  });
  return true;
}

Span pages_of(const Span& bytes) {
  const uint64_t size = sysconf(_SC_PAGESIZE);
  Span pages{bytes.start & -size, (bytes.end + size - 1) & -size};
  const Lock lock(Recorder::get().mutex());
  const Blocks& blocks = state<Blocks>(lock);
  if (blocks.has_bytes_in(pages.start, bytes.start)) pages.start += size;
  if (blocks.has_bytes_in(bytes.end, pages.end)) pages.end -= size;
  return pages;
}

}  // namespace

void guard(const Event& copy) {
  const bool is_download = copy.memory == Memory::Pinned;
  if (!(copy.flags & flag::Async) || copy.flags & flag::EagerSource ||
      is_host(copy.memory) == is_host(copy.source_memory)) {
    return;
  }
  const uint64_t start = is_download ? copy.address : copy.source;
  const std::optional<Block> block = block_at(start);
  // The program may use the gaps between the rows of a pitched copy.
  const bool is_flat =
      !copy.shape ||
      (copy.shape->depth == 1 && copy.shape->width == (is_download ? copy.shape->pitch : copy.shape->source_pitch));
  if (!block || block->memory != Memory::Pinned || !block->is_usable || block->is_slab || !is_flat) return;
  const Span bytes{start, std::min(block->end, end_of(start, copy.size))}, pages = pages_of(bytes);
  Device* device = pages.start < pages.end ? Device::current() : nullptr;
  if (!device) return;
  // An upload of what is being downloaded must not loosen that guard; any other overlap gives way to the new one.
  if (!is_download && is_guarded(pages.start, pages.end)) return;
  release_guards(pages.start, pages.end);
  static const bool has_thread = start_gate_thread();
  const Clock::duration hold = next_hold(copy.stack);
  catch_faults(on_fault, [] { release_guards(); });
  const auto gate = has_thread ? device->gates.enqueue(static_cast<CUstream>(copy.stream_handle)) : std::nullopt;
  if (!gate) return;
  const std::lock_guard lock(guards().mutex);
  guards().all.push_back({bytes, pages, is_download, *gate, Clock::now() + hold});
  protect(pages, is_download ? PROT_NONE : PROT_READ);
  guards().added.notify_one();
}

void end_holds() {
  {
    const std::lock_guard lock(guards().mutex);
    for (Guard& guard : guards().all) guard.held_until = {};
  }
  release_finished();
}

void release_guards(uint64_t start, uint64_t end) {
  release_if([&](const Guard& guard) { return guard.overlaps(start, end); });
}

bool is_guarded(uint64_t start, uint64_t end) {
  const std::lock_guard lock(guards().mutex);
  return std::any_of(guards().all.begin(), guards().all.end(), [&](const Guard& guard) {
    return guard.is_armed && guard.is_download && guard.overlaps(start, end);
  });
}

}  // namespace allotrace::deep
