// The native stacks that a thread has had; see native_frames.cpp.
#pragma once

#include <cstdint>
#include <vector>

#include "recorder/flat_map.hpp"

namespace allotrace {

// Return addresses, innermost first, as far as the innermost Python frame.
struct NativePath {
  struct Return {
    uint64_t address : 48;
    uint64_t words : 16;  // up the stack from the first slot
  };
  struct Returns {
    const Return *first, *last;
    const Return* begin() const { return first; }
    const Return* end() const { return last; }
  };

  Returns returns;  // one more than `count` if the path ends in the interpreter
  size_t count;
  uint64_t hash;

  uintptr_t operator[](size_t index) const { return returns.first[index].address; }
};

struct NativePaths {
  struct Likely {
    NativePath path;
    const NativePath::Return* next = nullptr;  // those of the path that followed it last time
  };

  FlatMap<Likely> likely;  // by the first slot and the occasion
  Likely* last = nullptr;
  uint64_t last_hash = 0, last_two_hashes = 0;
  FlatMap<NativePath> known;                            // by the first slot, and a rank among those that share it
  std::vector<arena::Vector<NativePath::Return>> kept;  // what they point to
  NativePath latest;
  std::vector<NativePath::Return> latest_returns;
};

}  // namespace allotrace
