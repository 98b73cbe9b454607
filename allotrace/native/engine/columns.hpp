// How tables cross from native/bridge.py and back.
#pragma once

#include <cstddef>
#include <cstring>
#include <exception>
#include <new>
#include <vector>

#include "schema.hpp"

#define ALLOTRACE_EXPORT extern "C" __attribute__((visibility("default")))
// As NumPy lays records out. With `#pragma pack`, a reference could bind to a misaligned member.
#define ALLOTRACE_PACKED __attribute__((packed))

namespace allotrace {

using Row = int32_t;
using BlockId = int32_t;

// The columns of trace/events.py, in its order.
struct Columns {
  int64_t count;
  const int64_t *time, *duration;
  const Op* op;
  const int32_t *name, *label, *thread;
  const int16_t* device;
  const int32_t *stream, *cuda_event, *graph;
  const int16_t* result;
  const uint32_t* flags;
  const int16_t *pool, *within;
  int32_t* block;
  const uint64_t *address, *size;
  const Memory* memory;
  const uint64_t* source;
  const Memory* source_memory;
  const int64_t* value;
  const int32_t *stack, *origin;

  bool has(Row row, uint32_t flag) const { return flags[row] & flag; }
  bool succeeded(Row row) const { return result[row] == 0; }
};

template <class T>
struct View {
  const T* data;
  int64_t count;

  const T* begin() const { return data; }
  const T* end() const { return data + count; }
  const T& operator[](int64_t index) const { return data[index]; }
};

struct ALLOTRACE_PACKED Pointer {
  Row row;
  uint64_t address;
  uint16_t offset, parameter, parameter_size;
  Memory memory;
  uint8_t flags;
};

using Allocate = void* (*)(int64_t count, int64_t item_size);

// Room for the next output table, owned by NumPy.
template <class T>
T* output(Allocate allocate, size_t count) {
  void* room = allocate(count, sizeof(T));
  if (!room) throw std::bad_alloc();
  return static_cast<T*>(room);
}

template <class T>
void output(Allocate allocate, std::vector<T>& table) {
  T* room = output<T>(allocate, table.size());
  if (!table.empty()) std::memcpy(room, table.data(), table.size() * sizeof(T));
  std::vector<T>().swap(table);
}

// No exception may unwind into Python.
template <class Work>
int guarded(Work&& work) {
  try {
    work();
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

}  // namespace allotrace
