// What the two halves of the CuPy adaptor share. Everything here is called with the GIL held.
#pragma once

#include <Python.h>
#include <dlfcn.h>

#include "pools.hpp"

namespace allotrace::cupy {

#define PYTHON(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(dlsym(RTLD_DEFAULT, #name))

// This library does not link to Python, and finds its functions at run time.
struct Python {
  PYTHON(Py_IncRef);
  PYTHON(Py_DecRef);
  PYTHON(PyCMethod_New);
  PYTHON(PyDict_GetItem);
  PYTHON(PyErr_Clear);
  PYTHON(PyLong_AsUnsignedLongLongMask);
  PYTHON(PyObject_CallNoArgs);
  PYTHON(PyObject_GetAttr);
  PYTHON(PyObject_SetItem);
  PYTHON(PyUnicode_InternFromString);
  PyObject* none = static_cast<PyObject*>(dlsym(RTLD_DEFAULT, "_Py_NoneStruct"));
  PyObject* ptr = PyUnicode_InternFromString("ptr");

  // Takes over the reference, which may be null.
  std::optional<uint64_t> word(PyObject* number) const {
    if (!number) return std::nullopt;
    const uint64_t value = PyLong_AsUnsignedLongLongMask(number);
    Py_DecRef(number);
    return value;
  }
};

#undef PYTHON

// Set by the first call of allotrace_cupy_method.
extern const Python* python;

// An address of 0 is a failure.
void log_malloc(uint64_t address, uint64_t size, std::optional<uint64_t> stream);
void log_free(uint64_t address);

}  // namespace allotrace::cupy
