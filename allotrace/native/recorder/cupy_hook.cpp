// The methods of our CuPy MemoryHook. CuPy calls four for each array, so in Python they would cost more than all the
// rest of recording. This library does not link to Python, and finds its functions at run time.
#include <Python.h>
#include <dlfcn.h>

#include "pools.hpp"

namespace allotrace {
namespace {

#define PYTHON(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(dlsym(RTLD_DEFAULT, #name))

struct Python {
  PYTHON(Py_IncRef);
  PYTHON(Py_DecRef);
  PYTHON(PyCMethod_New);
  PYTHON(PyErr_Clear);
  PYTHON(PyLong_AsUnsignedLongLongMask);
  PYTHON(PyObject_CallNoArgs);
  PYTHON(PyObject_GetAttr);
  PYTHON(PyUnicode_InternFromString);
  PyObject* none = static_cast<PyObject*>(dlsym(RTLD_DEFAULT, "_Py_NoneStruct"));
  PyObject* ptr = PyUnicode_InternFromString("ptr");
};

const Python* python;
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

std::optional<const void*> stream_from(PyObject* get_current_stream) {
  PyObject* stream = python->PyObject_CallNoArgs(get_current_stream);
  PyObject* handle = stream ? python->PyObject_GetAttr(stream, python->ptr) : nullptr;
  std::optional<const void*> found;
  if (handle) found = reinterpret_cast<const void*>(python->PyLong_AsUnsignedLongLongMask(handle));
  python->Py_DecRef(handle);
  python->Py_DecRef(stream);
  return found;
}

void allocated(PyObject* get_current_stream, const Keywords& given) {
  PoolCall call{pool, allocate_name, given["mem_ptr"], given["size"], {}};
  if (!call.size || !Recorder::get().is_on()) return;
  call.stream = stream_from(get_current_stream);
  hook([&](Thread& thread) { log_pool_alloc(thread, call, call.address ? 0 : 2); });
}

// The block goes back to the stream that it was allocated on, and the size given here is a rounded one.
void freeing(PyObject*, const Keywords& given) {
  hook([&](Thread& thread) { log_pool_event(thread, Op::Free, {pool, free_name, given["mem_ptr"], 0, {}}); });
}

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

// One of the methods, or None after the last. Called with the GIL held.
ALLOTRACE_EXPORT PyObject* allotrace_cupy_method(int index, PyObject* get_current_stream) {
  if (!python) python = new Python, pool = Recorder::get().pool("cupy", "device");
  if (static_cast<size_t>(index) < std::size(methods)) {
    return python->PyCMethod_New(&methods[index], get_current_stream, nullptr, nullptr);
  }
  python->Py_IncRef(python->none);
  return python->none;
}

}  // namespace allotrace
