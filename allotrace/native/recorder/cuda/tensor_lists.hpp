// PyTorch gives its multi-tensor kernels, and cat, tables of a fixed size whose unused entries hold stale pointers.
// Only a launch's grid says which entries are in use.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "driver.hpp"

namespace allotrace {

struct Grid {
  uint32_t x = 0, y = 0;
};

// The layout of one such parameter. It begins with rows of `capacity` 8-byte words, and each row has one for each
// tensor.
class TensorLists {
 public:
  // From a kernel's mangled name and its parameters' sizes. Empty unless both are those of a known layout.
  static std::optional<TensorLists> of(std::string_view kernel, const std::vector<size_t>& sizes);

  size_t parameter() const { return parameter_; }

  // Flags those of the launch's pointers that are entries in use. `bytes` are the whole parameter's.
  ALLOTRACE_APART void flag_entries(Event& launch, const char* bytes, Grid grid) const;

 private:
  enum class Selection : uint8_t {
    ByTable,  // a table names the tensor, and the chunk of it, for each block
    ByGridX,  // a block for each tensor
    ByGridY,  // a row of blocks for each tensor, which may be empty
  };
  struct Entries {
    size_t count = 0;
    bool resumes_first = false;
  };

  static std::optional<TensorLists> of_multi_tensor(std::string_view kernel, size_t size);
  Entries entries_by_table(const char* bytes, size_t blocks) const;

  Selection selection_ = Selection::ByGridX;
  size_t parameter_ = 0, capacity_ = 0;
  uint8_t address_rows_ = 1;                                   // a bit for each row that holds addresses
  size_t max_blocks_ = 0, tensors_at_ = 0, tensor_bytes_ = 0;  // of the table
};

}  // namespace allotrace
