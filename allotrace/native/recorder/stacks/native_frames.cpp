// Native stacks at the price of one comparison a frame.
//
// The unwinder takes microseconds, so it runs once for each new path and we remember where it found the return
// addresses. When the same stack slot holds the same return address again, the same function is at the same depth,
// and its own return address is where it was last time. Only slots of this thread's own stack are ever read.
#include <unwind.h>

#include <utility>

#include "first_where.hpp"
#include "frames.hpp"
#include "recorder/cuda/unaligned.hpp"

namespace allotrace {
namespace {

constexpr size_t kMaxRemembered = 1 << 12;

struct Unwinding {
  uintptr_t first_slot;
  NativePath::Return returns[kMaxNativeFrames];
  size_t count = 0;
  bool has_reached_python = false, is_exact = true;
};

_Unwind_Reason_Code visit(_Unwind_Context* context, void* data) {
  auto& unwinding = *static_cast<Unwinding*>(data);
  const uintptr_t slot = _Unwind_GetCFA(context) - sizeof(void*), address = _Unwind_GetIP(context);
  if ((!unwinding.count && slot < unwinding.first_slot) || !address) return _URC_NO_REASON;
  const uintptr_t distance = slot - unwinding.first_slot;
  NativePath::Return& next = unwinding.returns[unwinding.count++];
  next.address = address, next.words = distance / sizeof(void*);
  unwinding.is_exact &= next.words * sizeof(void*) == distance;  // or it is on another stack, which may go away
  unwinding.has_reached_python = is_in_interpreter_loop(address);
  return unwinding.has_reached_python || unwinding.count == kMaxNativeFrames ? _URC_END_OF_STACK : _URC_NO_REASON;
}

// Whole words are compared, since taking out the address would double the work. It has only the low 48 bits.
__attribute__((no_sanitize("address", "thread"))) bool differs(const uintptr_t* slots, const NativePath::Return* each) {
  return (slots[each->words] ^ read<uint64_t>(each)) << 16;
}

// Innermost first, so that a slot is read only once those before it have shown that it is in use.
bool is_on_stack(const NativePath& path, uintptr_t first_slot) {
  const auto* slots = reinterpret_cast<const uintptr_t*>(first_slot);
  return first_where<1>(path.returns.first, [=](auto* each) { return differs(slots, each); }) == path.returns.last;
}

uint64_t key_of(uintptr_t first_slot, uint64_t rank) { return first_slot + (rank << 48); }

ALLOTRACE_COLD const NativePath& unwind(NativePaths& paths, uintptr_t first_slot, uint64_t rank) {
  Unwinding unwinding;
  unwinding.first_slot = first_slot;
  _Unwind_Backtrace(visit, &unwinding);
  std::vector<NativePath::Return>& returns = paths.latest_returns;
  returns.assign(unwinding.returns, unwinding.returns + unwinding.count);
  returns.push_back({});  // which is on no stack, and so ends every comparison
  NativePath& path = paths.latest;
  path = {{returns.data(), &returns.back()}, unwinding.count - unwinding.has_reached_python, 0};
  for (size_t i = 0; i < path.count; ++i) path.hash = mix(path.hash, path[i]);
  // On other processors, and across a signal frame, the return address is not where a call would push it.
  if (!unwinding.count || !unwinding.is_exact || !is_on_stack(path, first_slot)) return path;
  if (paths.kept.size() == kMaxRemembered) paths.likely.clear(), paths.known.clear(), paths.kept.clear(), rank = 0;
  const auto& kept = paths.kept.emplace_back(returns.begin(), returns.end());
  path.returns = {kept.data(), &kept.back()};
  return paths.known.put(key_of(first_slot, rank), path);
}

ALLOTRACE_APART const NativePath& search(NativePaths& paths, uintptr_t first_slot, uint64_t occasion_key) {
  const NativePath* path;
  paths.last = nullptr;  // its table may move
  uint64_t rank = 0;
  while ((path = paths.known.find(key_of(first_slot, rank))) && !is_on_stack(*path, first_slot)) ++rank;
  if (!path) return unwind(paths, first_slot, rank);
  if (paths.likely.size() == kMaxRemembered) paths.likely.clear();
  return paths.likely.put(occasion_key, {*path}).path;
}

// A step has more paths than stay in the processor's cache, but takes them in the same order.
void fetch_next(NativePaths& paths, NativePaths::Likely& found) {
  if (paths.last) paths.last->next = found.path.returns.first;
  paths.last = &found;
  const auto next = reinterpret_cast<uintptr_t>(found.next);
  for (size_t line = 0; next && line < 6; ++line) __builtin_prefetch(reinterpret_cast<void*>(next + 64 * line), 0, 2);
}

}  // namespace

ALLOTRACE_HOT const NativePath& native_path(Thread& thread, uint64_t occasion) {
  const uintptr_t first_slot = reinterpret_cast<uintptr_t>(__builtin_dwarf_cfa()) - sizeof(void*);
  NativePaths& paths = thread.paths;
  const uint64_t key = mix(occasion ? occasion : paths.last_two_hashes, first_slot);
  NativePaths::Likely* const likely = paths.likely.find(key);
  const bool is_right = likely && is_on_stack(likely->path, first_slot);
  if (is_right) fetch_next(paths, *likely);
  const NativePath* const path = is_right ? &likely->path : &search(paths, first_slot, key);
  paths.last_two_hashes = mix(std::exchange(paths.last_hash, path->hash) * 3, path->hash);
  return *path;
}

}  // namespace allotrace
