// Gets CuPy's pool to tell us of each block.
//
// CuPy's memory hooks belong to one thread. Its pool asks "has this thread any hooks?" before every allocation and
// free, through a pointer that Cython keeps; we replace that pointer, and add our hook to each thread that asks.
//
// Calling a hook costs CuPy more than all the rest of recording. So we also wrap the two entry points that
// nearly every block passes, and for those answer "none" and log the block ourselves, unless the program has hooks too.
#include "cupy.hpp"

#include <algorithm>

namespace allotrace::cupy {
namespace {

using Method = PyObject* (*)(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* names);

int (*has_hooks)(int);
PyObject* (*get_hooks)(int);
intptr_t (*current_stream)();
PyObject *our_name, *our_hook, *block_address;
Method pool_malloc;
destructor block_dealloc;

// A wrapped call that can log its block itself. Whether it does is settled when the pool next asks for hooks.
struct Shortcut {
  static inline thread_local Shortcut* offered = nullptr;

  explicit Shortcut(uint64_t freed) : freed(freed), outer(std::exchange(offered, this)) {}
  Shortcut(const Shortcut&) = delete;
  ~Shortcut() { offered = outer; }

  void take() {
    is_taken = true;
    if (freed) return log_free(freed);
    if (const intptr_t handle = current_stream(); handle != -1) {
      stream = handle;
    } else {
      python->PyErr_Clear();
    }
  }

  const uint64_t freed;  // 0 for an allocation
  Shortcut* const outer;
  bool is_taken = false;
  std::optional<uint64_t> stream;
};

int has_hooks_after_adding_ours(int skip_dispatch) {
  Shortcut* const shortcut = std::exchange(Shortcut::offered, nullptr);
  if (!Recorder::get().is_on()) return has_hooks(skip_dispatch);
  // Asked each time: a thread that Python did not start loses its hooks whenever it leaves Python.
  PyObject* hooks = get_hooks(0);
  if (!hooks) return -1;
  const bool has_ours = python->PyDict_GetItem(hooks, our_name) || !python->PyObject_SetItem(hooks, our_name, our_hook);
  const bool has_others = PyDict_GET_SIZE(hooks) > 1;
  python->Py_DecRef(hooks);
  if (!has_ours) return -1;
  if (has_others || !shortcut) return 1;
  shortcut->take();
  return 0;
}

PyObject* logging_malloc(PyObject* pool, PyObject* const* arguments, Py_ssize_t count, PyObject* names) {
  if (count != 1 || names || !PyLong_Check(arguments[0])) return pool_malloc(pool, arguments, count, names);
  const uint64_t size = python->PyLong_AsUnsignedLongLongMask(arguments[0]);
  if (!size) return pool_malloc(pool, arguments, count, names);
  Shortcut shortcut(0);
  PyObject* pointer = pool_malloc(pool, arguments, count, names);
  if (!shortcut.is_taken) return pointer;
  if (!pointer) {
    log_malloc(0, size, shortcut.stream);
  } else if (const auto address = python->word(python->PyObject_GetAttr(pointer, python->ptr))) {
    log_malloc(*address, size, shortcut.stream);
  } else {
    python->PyErr_Clear();
  }
  return pointer;
}

void logging_dealloc(PyObject* block) {
  // Straight to the descriptor: nothing may take a reference to an object that is being destroyed.
  const uint64_t address =
      python->word(Py_TYPE(block_address)->tp_descr_get(block_address, block, nullptr)).value_or(0);
  if (!address) return block_dealloc(block);
  Shortcut shortcut(address);
  block_dealloc(block);
}

// Blocks are still freed while the interpreter tears its modules down.
PyObject* for_ever(PyObject* object) { return python->Py_IncRef(object), object; }

bool is_writable(const Module& module, const void* address) {
  const auto holds = [&](const Span& span) { return span.holds(reinterpret_cast<uintptr_t>(address)); };
  return !holds(module.relro) && std::any_of(module.writable.begin(), module.writable.end(), holds);
}

}  // namespace

// `inside` is any address in the module that holds the pointer.
ALLOTRACE_EXPORT int allotrace_watch_cupy(uintptr_t inside, int (*ask)(int), PyObject* (*get)(int), PyObject* name,
                                          PyObject* hook) {
  const auto module = module_at(inside);
  if (!module || has_hooks) return 0;
  has_hooks = ask, get_hooks = get, our_name = for_ever(name), our_hook = for_ever(hook);
  int patched = 0;
  for (const Span& span : module->writable) {
    for (auto* slot = reinterpret_cast<uintptr_t*>((span.start + 7) & -8); uintptr_t(slot + 1) <= span.end; ++slot) {
      if (*slot != reinterpret_cast<uintptr_t>(ask)) continue;
      patched += patch(*module, slot, reinterpret_cast<uintptr_t>(&has_hooks_after_adding_ours));
    }
  }
  return patched;
}

// `method` and `address` are the descriptors of MemoryPool.malloc and PooledMemory.ptr. If the method is not as
// expected, the hook does all the work.
ALLOTRACE_EXPORT int allotrace_add_cupy_shortcuts(uintptr_t inside, PyMethodDescrObject* method,
                                                  PyTypeObject* block_type, PyObject* address,
                                                  intptr_t (*get_stream)()) {
  const auto module = module_at(inside);
  PyMethodDef* definition = method->d_method;
  if (!module || pool_malloc || !is_writable(*module, definition)) return 0;
  if (definition->ml_flags != (METH_FASTCALL | METH_KEYWORDS)) return 0;
  current_stream = get_stream, block_address = for_ever(address);
  pool_malloc = reinterpret_cast<Method>(reinterpret_cast<void (*)()>(definition->ml_meth));
  definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(logging_malloc));
  block_dealloc = std::exchange(block_type->tp_dealloc, logging_dealloc);
  return 1;
}

}  // namespace allotrace::cupy
