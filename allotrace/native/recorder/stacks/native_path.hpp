// The native stacks that a thread has had; see native_frames.cpp.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace allotrace {

// Return addresses, innermost first, as far as the innermost Python frame.
struct NativePath {
  struct Return {
    uintptr_t slot, address;
  };

  std::vector<Return> returns;  // one more than `count` if the path ends in the interpreter
  size_t count = 0;
  uint64_t hash = 0;

  uintptr_t operator[](size_t index) const { return returns[index].address; }
};

struct NativePaths {
  std::unordered_map<uintptr_t, std::vector<NativePath>> by_first_slot;
  size_t count = 0;
  NativePath latest;
};

}  // namespace allotrace
