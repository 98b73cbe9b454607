// The source lines of a cubin's instructions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace allotrace::kernels {

// We read it ourselves because most cubins exist only in the program's memory, and never reach the trace.
class LineTable {
 public:
  struct Place {
    std::string_view file;
    int32_t line = 0;
  };

  LineTable() = default;
  // Empty if the cubin has no lines. Of a damaged one, what could be read.
  explicit LineTable(std::string_view cubin);

  bool is_empty() const { return rows_.empty(); }
  // Code that was inlined from an installed header or package is given the line that called it.
  Place at(const std::string& function, uint64_t offset) const;

 private:
  struct Row {
    uint64_t offset;
    uint32_t file;
    int32_t line;  // 0 from the end of the function
  };
  class Reader;
  struct Relocation;

  void read_unit(Reader unit, const std::unordered_map<const char*, Relocation>& relocations);

  std::vector<std::string> files_;
  std::unordered_map<std::string, std::vector<Row>> rows_;  // by function
};

}  // namespace allotrace::kernels
