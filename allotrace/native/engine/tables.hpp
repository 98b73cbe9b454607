// How tables cross from native/bridge.py and back. Each carries the id of its layout, which is checked on arrival.
#pragma once

#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "generated/engine.hpp"
#include "schema.hpp"

#define ALLOTRACE_EXPORT extern "C" __attribute__((visibility("default")))

namespace allotrace {

template <class T>
constexpr uint64_t layout_of() {
  if constexpr (std::is_class_v<T>) {
    return T::kLayout;
  } else {
    return sizeof(T);
  }
}

struct Columns : EventColumns {
  bool has(Row row, uint32_t flag) const { return flags[row] & flag; }
  bool succeeded(Row row) const { return result[row] == 0; }
};

template <class T>
struct View : Table {
  static constexpr uint64_t kLayout = layout_of<T>();
  const T* begin() const { return static_cast<const T*>(data); }
  const T* end() const { return begin() + count; }
  const T& operator[](int64_t index) const { return begin()[index]; }
};

// Adds a table to the outputs, and returns its memory. Python frees that once the pass has succeeded.
void* add_output(Outputs* outputs, size_t count, size_t item_size, uint64_t layout);
void discard(Outputs* outputs);

template <class T>
T* output(Outputs* outputs, size_t count) {
  return static_cast<T*>(add_output(outputs, count, sizeof(T), layout_of<T>()));
}

template <class T>
void output(Outputs* outputs, std::vector<T>& table) {
  T* room = output<T>(outputs, table.size());
  if (!table.empty()) std::memcpy(room, table.data(), table.size() * sizeof(T));
  std::vector<T>().swap(table);
}

// Checks the inputs' layouts, and does the work. No exception may unwind into Python. `outputs` may be null.
template <class Work, class... Inputs>
int guarded(Outputs* outputs, Work&& work, const Inputs*... inputs) {
  if (((inputs->layout != Inputs::kLayout) || ...)) return int(Status::WrongLayout);
  Status status = Status::OutOfMemory;
  try {
    work();
    return int(Status::Ok);
  } catch (const std::bad_alloc&) {
  } catch (const std::length_error&) {
  } catch (const std::exception&) {
    status = Status::Failed;
  }
  if (outputs) discard(outputs);
  return int(status);
}

}  // namespace allotrace
