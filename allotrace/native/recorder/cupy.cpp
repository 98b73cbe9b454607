// CuPy's memory hooks belong to one thread. Its pool asks "has this thread any hooks?" before every allocation and
// free, through a pointer that Cython keeps; we stand in that pointer, and add our hook to each thread that asks.
#include "pools.hpp"

namespace allotrace {
namespace {

int (*has_hooks)(int);
void (*add_hook)();

// Called with the GIL held.
int has_hooks_after_adding_ours(int skip_dispatch) {
  thread_local bool added = false;
  if (!Recorder::get().is_on()) return has_hooks(skip_dispatch);
  // A thread that Python did not start loses its hooks each time it leaves Python.
  if (const int answer = added ? has_hooks(skip_dispatch) : 0) return answer;
  added = true;
  add_hook();
  return has_hooks(skip_dispatch);
}

}  // namespace

// `inside` is any address in the module that holds the pointer.
ALLOTRACE_EXPORT int allotrace_watch_cupy(uintptr_t inside, int (*original)(int), void (*add)()) {
  const auto module = module_at(inside);
  if (!module || has_hooks) return 0;
  has_hooks = original, add_hook = add;
  int patched = 0;
  for (const Span& span : module->writable) {
    for (auto* slot = reinterpret_cast<uintptr_t*>((span.start + 7) & -8); uintptr_t(slot + 1) <= span.end; ++slot) {
      if (*slot != reinterpret_cast<uintptr_t>(original)) continue;
      patched += patch(*module, slot, reinterpret_cast<uintptr_t>(&has_hooks_after_adding_ours));
    }
  }
  return patched;
}

}  // namespace allotrace
