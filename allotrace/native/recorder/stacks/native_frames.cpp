// Native stacks at the price of one comparison a frame.
//
// The unwinder takes microseconds, so it runs once for each new path and we remember where it found the return
// addresses. When the same stack slot holds the same return address again, the same function is at the same depth,
// and its own return address is where it was last time. Only slots of this thread's own stack are ever read.
#include <unwind.h>

#include <algorithm>
#include <utility>

#include "frames.hpp"

namespace allotrace {
namespace {

constexpr size_t kMaxRemembered = 1 << 12;

struct Unwinding {
  uintptr_t first_slot;
  NativePath::Return returns[kMaxNativeFrames];
  size_t count = 0;
  bool has_reached_python = false;
};

_Unwind_Reason_Code visit(_Unwind_Context* context, void* data) {
  auto& unwinding = *static_cast<Unwinding*>(data);
  const uintptr_t slot = _Unwind_GetCFA(context) - sizeof(void*), address = _Unwind_GetIP(context);
  if (slot < unwinding.first_slot || !address) return _URC_NO_REASON;
  unwinding.returns[unwinding.count++] = {slot, address};
  unwinding.has_reached_python = is_in_interpreter_loop(address);
  return unwinding.has_reached_python || unwinding.count == kMaxNativeFrames ? _URC_END_OF_STACK : _URC_NO_REASON;
}

// Innermost first, so that a slot is read only once those before it have shown that it is in use.
__attribute__((no_sanitize("address", "thread"))) bool is_on_stack(const NativePath& path) {
  for (const auto& [slot, address] : path.returns) {
    if (*reinterpret_cast<const uintptr_t*>(slot) != address) return false;
  }
  return true;
}

bool can_be_recognised(const NativePath& path, uintptr_t first_slot) {
  uintptr_t last = first_slot;
  for (const NativePath::Return& each : path.returns) {
    if (each.slot - std::exchange(last, each.slot) > (1 << 20)) return false;  // another stack, which may go away
  }
  // On other processors, and across a signal frame, the return address is not where a call would push it.
  return !path.returns.empty() && is_on_stack(path);
}

__attribute__((noinline)) const NativePath& unwind(NativePaths& paths, uintptr_t first_slot) {
  Unwinding unwinding;
  unwinding.first_slot = first_slot;
  _Unwind_Backtrace(visit, &unwinding);
  NativePath& path = paths.latest;
  path.returns.assign(unwinding.returns, unwinding.returns + unwinding.count);
  path.count = unwinding.count - unwinding.has_reached_python;
  path.hash = 0;
  for (size_t i = 0; i < path.count; ++i) path.hash = mix(path.hash, path[i]);
  if (can_be_recognised(path, first_slot)) {
    if (++paths.count > kMaxRemembered) paths.by_first_slot.clear(), paths.count = 1;
    paths.by_first_slot[first_slot].push_back(path);
  }
  return path;
}

}  // namespace

__attribute__((noinline)) const NativePath& native_path(Thread& thread) {
  const uintptr_t first_slot = reinterpret_cast<uintptr_t>(__builtin_dwarf_cfa()) - sizeof(void*);
  if (const auto found = thread.paths.by_first_slot.find(first_slot); found != thread.paths.by_first_slot.end()) {
    std::vector<NativePath>& paths = found->second;
    const auto path = std::find_if(paths.begin(), paths.end(), is_on_stack);
    if (path == paths.begin()) return *path;
    if (path != paths.end()) {
      std::iter_swap(path, path - 1);  // the frequent ones drift to the front
      return *(path - 1);
    }
  }
  return unwind(thread.paths, first_slot);
}

}  // namespace allotrace
