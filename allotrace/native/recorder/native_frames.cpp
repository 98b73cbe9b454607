// Native stacks at the price of a hash lookup a frame.
//
// The unwinder takes microseconds, so it runs once for each new path and we remember where it found the return
// addresses. When the same stack slot holds the same return address again, the same function is at the same depth,
// and its own return address is where it was last time. Only slots of this thread's own stack are ever read.
#include <unwind.h>

#include "frames.hpp"

namespace allotrace {
namespace {

constexpr size_t kMaxRemembered = 1 << 16;
constexpr uintptr_t kOutermost = 0;

struct Unwound {
  static constexpr size_t kMax = kMaxNativeFrames + 8;
  uintptr_t first_slot;
  uintptr_t slots[kMax], addresses[kMax];
  size_t count = 0;
};

_Unwind_Reason_Code visit(_Unwind_Context* context, void* data) {
  auto& unwound = *static_cast<Unwound*>(data);
  const uintptr_t slot = _Unwind_GetCFA(context) - sizeof(void*), address = _Unwind_GetIP(context);
  if (slot < unwound.first_slot || !address) return _URC_NO_REASON;
  unwound.slots[unwound.count] = slot;
  unwound.addresses[unwound.count++] = address;
  return unwound.count == Unwound::kMax ? _URC_END_OF_STACK : _URC_NO_REASON;
}

__attribute__((no_sanitize("address", "thread"))) uintptr_t read_slot(uintptr_t slot) {
  return *reinterpret_cast<const uintptr_t*>(slot);
}

// Returns whether to go on.
bool add(NativeFrames& frames, uintptr_t address) {
  if (is_in_interpreter_loop(address)) return false;
  frames.addresses[frames.count++] = address;
  return frames.count < kMaxNativeFrames;
}

bool recall(NativeFrames& frames, const Thread& thread, uintptr_t slot) {
  while (slot != kOutermost) {
    const uintptr_t address = read_slot(slot);
    const auto next = thread.next_slot.find(mix(mix(0, slot), address));
    if (next == thread.next_slot.end()) return false;
    if (!add(frames, address)) break;
    slot = next->second;
  }
  return true;
}

void remember(Thread& thread, const Unwound& unwound) {
  if (thread.next_slot.size() > kMaxRemembered) thread.next_slot.clear();
  for (size_t i = 0; i < unwound.count; ++i) {
    const bool is_last = i + 1 == unwound.count;
    // On other processors, and across a signal frame, the return address is not where a call would push it.
    if (read_slot(unwound.slots[i]) != unwound.addresses[i] || (is_last && unwound.count == Unwound::kMax)) return;
    if (!is_last && unwound.slots[i + 1] - unwound.slots[i] > (1 << 20)) return;  // another stack, which may go away
    thread.next_slot[mix(mix(0, unwound.slots[i]), unwound.addresses[i])] = is_last ? kOutermost : unwound.slots[i + 1];
  }
}

}  // namespace

__attribute__((noinline)) void NativeFrames::read(Thread& thread) {
  const uintptr_t first_slot = reinterpret_cast<uintptr_t>(__builtin_dwarf_cfa()) - sizeof(void*);
  count = 0;
  if (recall(*this, thread, first_slot)) return;
  Unwound unwound;
  unwound.first_slot = first_slot;
  _Unwind_Backtrace(visit, &unwound);
  remember(thread, unwound);
  count = 0;
  for (size_t i = 0; i < unwound.count && add(*this, unwound.addresses[i]); ++i) continue;
}

}  // namespace allotrace
