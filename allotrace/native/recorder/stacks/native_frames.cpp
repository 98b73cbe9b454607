// Native stacks at the price of one comparison a frame.
//
// The unwinder takes microseconds, so it runs once for each new path and we remember where it found the return
// addresses. When the same stack slot holds the same return address again, the same function is at the same depth,
// and its own return address is where it was last time. Only slots of this thread's own stack are ever read.
#include <unwind.h>

#include <utility>

#include "frames.hpp"

namespace allotrace {
namespace {

constexpr size_t kMaxRemembered = 1 << 12;

struct Unwinding {
  uintptr_t slot;  // of the latest return address
  NativePath::Return returns[kMaxNativeFrames];
  size_t count = 0;
  bool has_reached_python = false, is_exact = true;
};

_Unwind_Reason_Code visit(_Unwind_Context* context, void* data) {
  auto& unwinding = *static_cast<Unwinding*>(data);
  const uintptr_t slot = _Unwind_GetCFA(context) - sizeof(void*), address = _Unwind_GetIP(context);
  if ((!unwinding.count && slot < unwinding.slot) || !address) return _URC_NO_REASON;
  const uintptr_t distance = slot - std::exchange(unwinding.slot, slot);
  NativePath::Return& next = unwinding.returns[unwinding.count++];
  next.address = address, next.words = distance / sizeof(void*);
  unwinding.is_exact &= next.words * sizeof(void*) == distance;  // or it is on another stack, which may go away
  unwinding.has_reached_python = is_in_interpreter_loop(address);
  return unwinding.has_reached_python || unwinding.count == kMaxNativeFrames ? _URC_END_OF_STACK : _URC_NO_REASON;
}

// Innermost first, so that a slot is read only once those before it have shown that it is in use.
__attribute__((no_sanitize("address", "thread"))) bool is_on_stack(const NativePath& path, uintptr_t first_slot) {
  const auto* slot = reinterpret_cast<const uintptr_t*>(first_slot);
  for (const NativePath::Return each : path.returns) {
    if (*(slot += each.words) != each.address) return false;
  }
  return true;
}

uint64_t key_of(uintptr_t first_slot, uint64_t rank) { return first_slot + (rank << 48); }

ALLOTRACE_COLD const NativePath& unwind(NativePaths& paths, uintptr_t first_slot, uint64_t rank) {
  Unwinding unwinding;
  unwinding.slot = first_slot;
  _Unwind_Backtrace(visit, &unwinding);
  std::vector<NativePath::Return>& returns = paths.latest_returns;
  returns.assign(unwinding.returns, unwinding.returns + unwinding.count);
  NativePath& path = paths.latest;
  path = {{returns.data(), returns.data() + returns.size()}, unwinding.count - unwinding.has_reached_python, 0};
  for (size_t i = 0; i < path.count; ++i) path.hash = mix(path.hash, path[i]);
  // On other processors, and across a signal frame, the return address is not where a call would push it.
  if (returns.empty() || !unwinding.is_exact || !is_on_stack(path, first_slot)) return path;
  if (paths.kept.size() == kMaxRemembered) paths.likely.clear(), paths.known.clear(), paths.kept.clear(), rank = 0;
  paths.kept.push_back(std::move(returns));
  return paths.known.put(key_of(first_slot, rank), path);
}

__attribute__((noinline)) const NativePath& search(NativePaths& paths, uintptr_t first_slot, uint64_t occasion_key) {
  const NativePath* path;
  uint64_t rank = 0;
  while ((path = paths.known.find(key_of(first_slot, rank))) && !is_on_stack(*path, first_slot)) ++rank;
  if (!path) return unwind(paths, first_slot, rank);
  if (paths.likely.size() == kMaxRemembered) paths.likely.clear();
  return paths.likely.put(occasion_key, *path);
}

}  // namespace

__attribute__((noinline)) const NativePath& native_path(Thread& thread, uint64_t occasion) {
  const uintptr_t first_slot = reinterpret_cast<uintptr_t>(__builtin_dwarf_cfa()) - sizeof(void*);
  NativePaths& paths = thread.paths;
  const uint64_t key = mix(occasion ? occasion : paths.last_hash, first_slot);
  const NativePath* path = paths.likely.find(key);
  if (!path || !is_on_stack(*path, first_slot)) path = &search(paths, first_slot, key);
  paths.last_hash = path->hash;
  return *path;
}

}  // namespace allotrace
