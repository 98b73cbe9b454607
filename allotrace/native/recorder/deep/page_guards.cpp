// Sees the host touch pinned memory while a copy may be using it, by protecting its pages. The device's own transfers
// do not go through the page table. The trace's order then says whether the host had waited.
//
// A system call on a protected page fails instead of faulting. So a page is protected only while a correct program
// would leave all of it alone: until the host could know that the copy is done, and only if it holds no other bytes.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "parts.hpp"
#include "recorder/os/sigsegv.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace::deep {
namespace {

constexpr size_t kMaxGuards = 256;

struct Guard {
  Span bytes, pages;
  bool is_download;
  Device* device;
  CUevent copied;
  bool is_armed = true;  // one that has fired is kept, for other threads that faulted at the same moment

  bool meets(uint64_t start, uint64_t end) const { return pages.start < end && start < pages.end; }
};

// Nothing that touches pinned memory runs under this lock, so a fault never finds its own thread holding it.
struct Guards {
  std::mutex mutex;
  std::vector<Guard> all;
  std::vector<Span> recent;  // released, though a thread may have faulted on one and not yet reached our handler
};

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
  const Lock lock(g.mutex);
  const auto released = [&](Guard& guard) {
    if (!test(guard)) return false;
    disarm(guard);
    guard.device->give_back(guard.copied);
    if (g.recent.size() == kMaxGuards) g.recent.erase(g.recent.begin());
    g.recent.push_back(guard.pages);
    return true;
  };
  g.all.erase(std::remove_if(g.all.begin(), g.all.end(), released), g.all.end());
}

bool on_fault(const Fault& fault) {
  bool is_ours = false, is_in_copy = false, writes = fault.writes;
  {
    const Lock lock(guards().mutex);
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
    stamp(event, thread, writes ? Op::HostWrite : Op::HostRead);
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
  // The gaps of a pitched copy are the program's to use.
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
  const CUevent copied = device->take_event();
  if (driver().cuEventRecord(copied, static_cast<CUstream>(copy.stream_handle))) return;
  catch_faults(on_fault, [] { release_guards(); });
  const Lock lock(guards().mutex);
  if (guards().all.size() < kMaxGuards && protect(pages, is_download ? PROT_NONE : PROT_READ)) {
    guards().all.push_back({bytes, pages, is_download, device, copied});
  } else {
    device->give_back(copied);
  }
}

void release_finished_guards() {
  std::vector<CUevent> finished;
  for (const Guard& guard : (Lock(guards().mutex), std::vector(guards().all))) {
    if (driver().cuEventQuery(guard.copied) != CUDA_ERROR_NOT_READY) finished.push_back(guard.copied);
  }
  release_if([&](const Guard& guard) { return std::count(finished.begin(), finished.end(), guard.copied); });
}

void release_guards(uint64_t start, uint64_t end) {
  release_if([&](const Guard& guard) { return guard.meets(start, end); });
}

bool is_guarded(uint64_t start, uint64_t end) {
  const Lock lock(guards().mutex);
  return std::any_of(guards().all.begin(), guards().all.end(), [&](const Guard& guard) {
    return guard.is_armed && guard.is_download && guard.meets(start, end);
  });
}

}  // namespace allotrace::deep
