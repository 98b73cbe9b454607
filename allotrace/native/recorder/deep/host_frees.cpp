// Sees CUDA's memory given to free(), and so to delete, before the C library crashes on it. We patch each binary's
// import table, which works in a process that is already running.
#include <dlfcn.h>
#include <elf.h>

#include <cstdlib>
#include <set>

#include "deep.hpp"
#include "parts.hpp"
#include "recorder/os/modules.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace::deep {
namespace {

// A coarse filter that needs no lock: which 2 MiB stretches of addresses have ever held a block.
constexpr int kStretchBits = 21;
constexpr size_t kFilterSize = 1 << 20;
std::atomic<bool> may_hold_block[kFilterSize];

std::atomic<bool>& filter(uint64_t address) { return may_hold_block[mix(0, address >> kStretchBits) % kFilterSize]; }

void record(Thread& thread, uint64_t address) {
  // This thread may be freeing something of ours with the lock held.
  std::unique_lock lock(Recorder::get().mutex(), std::defer_lock);
  for (int tries = 0; tries < 100 && !lock.try_lock(); ++tries) sched_yield();
  if (!lock) return;
  lock.unlock();
  const std::optional<Block> block = block_at(address);
  if (!block || block->memory == Memory::Registered || block->memory == Memory::Pageable) return;
  static Name name("free");
  Event event;
  init_event(event, thread, Op::HostFree);
  event.address = address, event.memory = block->memory, event.result = 0;
  event.name = Recorder::get().id_of(name);
  event.stack = capture_stack(thread, Native::Always);
  Recorder::get().write(event, thread.epoch);
}

void watched_free(void* pointer) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  if (filter(address).load(std::memory_order_relaxed) && is_enabled()) {
    hook([&](Thread& thread) { record(thread, address); });
  }
  std::free(pointer);
}

void patch_imports(const Module& module) {
  for (uintptr_t* slot : import_slots(module, "free")) {
    // One that is not yet bound points back into its own binary. One bound to another allocator is left alone.
    if (*slot == reinterpret_cast<uintptr_t>(&std::free) || module.whole.holds(*slot)) {
      patch(module, slot, reinterpret_cast<uintptr_t>(&watched_free));
    }
  }
}

void patch_new_modules() {
  static std::atomic<uint64_t> loads_seen{0};
  static std::atomic<bool> scanning{false};
  static auto* const seen = new std::set<std::pair<uintptr_t, std::string>>;
  const uint64_t count = load_count();
  if (count == loads_seen || scanning.exchange(true)) return;
  for (const Module& module : loaded_modules()) {
    const std::string name = module.file_name();
    const auto is = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
    if (is("liballotrace") || is("libcuda.") || is("libcupti") || is("libc.so") || is("ld-") || is("linux-")) continue;
    if (seen->emplace(module.base, module.path).second && module.pin()) patch_imports(module);
  }
  loads_seen = count;
  scanning = false;
}

}  // namespace

void watch_host_frees(const Block& block) {
  if (block.memory == Memory::Registered) return;  // free() is the right way to release it
  for (uint64_t at = block.start >> kStretchBits; at <= (block.end - 1) >> kStretchBits; ++at) {
    filter(at << kStretchBits).store(true, std::memory_order_relaxed);
  }
  patch_new_modules();
}

}  // namespace allotrace::deep
