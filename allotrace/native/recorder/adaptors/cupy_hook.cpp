// The methods of our CuPy MemoryHook.
#include "cupy.hpp"

namespace allotrace::cupy {

const Python* python;

namespace {

int16_t pool;
Name allocate_name("cupy allocate"), free_name("cupy free");

struct Keywords {
  PyObject* const* values;
  PyObject* names;

  uint64_t operator[](std::string_view wanted) const {
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
      PyObject* name = PyTuple_GET_ITEM(names, i);
      if (std::string_view(static_cast<const char*>(PyUnicode_DATA(name)), PyUnicode_GET_LENGTH(name)) == wanted) {
        return python->PyLong_AsUnsignedLongLongMask(values[i]);
      }
    }
    return 0;
  }
};

std::optional<uint64_t> stream_from(PyObject* get_current_stream) {
  PyObject* stream = python->PyObject_CallNoArgs(get_current_stream);
  const auto handle = python->word(stream ? python->PyObject_GetAttr(stream, python->ptr) : nullptr);
  python->Py_DecRef(stream);
  return handle;
}

void allocated(PyObject* get_current_stream, const Keywords& given) {
  const uint64_t size = given["size"];
  if (size && Recorder::get().is_on()) log_malloc(given["mem_ptr"], size, stream_from(get_current_stream));
}

void freeing(PyObject*, const Keywords& given) { log_free(given["mem_ptr"]); }
void growing(PyObject*, const Keywords&) { Thread::get().within = pool; }
void grown(PyObject*, const Keywords&) { Thread::get().within = 0; }
void nothing(PyObject*, const Keywords&) {}

template <void (*Step)(PyObject*, const Keywords&)>
PyMethodDef method(const char* name) {
  const auto call = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* names) {
    Step(self, {arguments + count, names});
    python->PyErr_Clear();  // a hook that raised would fail the program's allocation
    python->Py_IncRef(python->none);
    return python->none;
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL | METH_KEYWORDS, ""};
}

PyMethodDef methods[] = {method<growing>("alloc_preprocess"),  method<grown>("alloc_postprocess"),
                         method<nothing>("malloc_preprocess"), method<allocated>("malloc_postprocess"),
                         method<freeing>("free_preprocess"),   method<nothing>("free_postprocess")};

}  // namespace

void log_malloc(uint64_t address, uint64_t size, std::optional<uint64_t> stream) {
  PoolCall call{pool, allocate_name, address, size, {}};
  if (stream) call.stream = reinterpret_cast<const void*>(*stream);
  hook([&](Thread& thread) { log_pool_alloc(thread, call, address ? 0 : 2); });
}

// The block goes back to the stream that it was allocated on, and CuPy knows only its rounded size.
void log_free(uint64_t address) {
  hook([&](Thread& thread) { log_pool_event(thread, Op::Free, {pool, free_name, address, 0, {}}); });
}

// One of the methods, or None after the last.
ALLOTRACE_EXPORT PyObject* allotrace_cupy_method(int index, PyObject* get_current_stream) {
  if (!python) python = new Python, pool = Recorder::get().pool("cupy", "device");
  if (static_cast<size_t>(index) < std::size(methods)) {
    return python->PyCMethod_New(&methods[index], get_current_stream, nullptr, nullptr);
  }
  python->Py_IncRef(python->none);
  return python->none;
}

}  // namespace allotrace::cupy
