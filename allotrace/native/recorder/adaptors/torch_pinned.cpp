// The adaptor for PyTorch's pinned allocator, which has no hooks: its virtual function `allocate` is replaced.
#include "pools.hpp"

namespace allotrace {
namespace {

Name allocate_name("torch allocate"), free_name("torch free");
int16_t pinned_pool;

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

ALLOTRACE_EXPORT int allotrace_watch_torch_pinned(uintptr_t** allocator) {
  uintptr_t* const slot = *allocator + kAllocateSlot;
  const auto module = module_at(reinterpret_cast<uintptr_t>(slot));
  if (!module || host_allocate) return 0;
  pinned_pool = Recorder::get().pool("torch", "pinned");
  host_allocate = reinterpret_cast<HostAllocate>(*slot);
  return patch(*module, slot, reinterpret_cast<uintptr_t>(&allocate_pinned));
}

}  // namespace allotrace
