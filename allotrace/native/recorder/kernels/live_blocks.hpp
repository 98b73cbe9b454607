// The innermost live blocks, with the sizes that were asked for, in the form that the patches search.
#pragma once

#include "recorder/recorder.hpp"

namespace allotrace::kernels {

struct Block {
  uint64_t start, end;
  uint32_t number;
  bool operator<(const Block& other) const { return start < other.start; }
  bool operator==(const Block& other) const { return start == other.start; }
};

// Get it with state<LiveBlocks>(lock).
class LiveBlocks {
 public:
  // Of CUDA's or of a pool's.
  void on_event(const Event& event);
  // The blocks that these words point into, or just past. By address.
  std::vector<Block> given(const arena::Vector<PointerWord>& words) const;
  // Each block's start and end.
  const std::vector<uint64_t>& bounds() const { return bounds_; }

 private:
  size_t first_ending_after(uint64_t address) const;
  void erase(uint64_t start, uint64_t end);

  std::vector<uint64_t> bounds_;
  std::vector<uint32_t> numbers_;
  uint32_t count_ = 0;
};

}  // namespace allotrace::kernels
