// The Python stack that a thread had last; see python_stack in python_frames.cpp.
#pragma once

#include <array>
#include <cstdint>

#include "recorder/os/arena.hpp"

namespace allotrace {

// The frames may be gone, so one is read only once a live frame has named it.
struct PythonPath {
  struct Link {
    void* frame = nullptr;
    uint64_t instruction = 0;
  };
  // Of a frame and its callers.
  struct Summary {
    uint64_t key = 0;
    void* method_frame = nullptr;  // the innermost that runs the method; see `Callers`
    bool has_other = false;
  };

  // By depth. The first is no frame's caller, not even the outermost's, so a comparison with it always fails.
  arena::Vector<Link> links{Link{this}};
  arena::Vector<Summary> summaries{1};
  size_t depth = 0;
  arena::Vector<void*> new_frames;    // innermost first
  std::array<uint8_t, 256> depths{};  // by a hash of its address, where a frame may be in `links`

  ALLOTRACE_COLD void make_room() { links.resize(2 * depth), summaries.resize(2 * depth); }
  uint8_t& depth_of(const void* frame) { return depths[reinterpret_cast<uintptr_t>(frame) * 0x9E3779B97F4A7C15 >> 56]; }
};

}  // namespace allotrace
