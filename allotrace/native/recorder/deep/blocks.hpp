// The live blocks, pools' included, with what it takes to touch them safely.
#pragma once

#include <map>

#include "recorder/cuda/driver.hpp"

namespace allotrace::deep {

struct Block {
  uint64_t start = 0, end = 0;
  Memory memory = Memory::Unknown;
  int device = kNone;
  bool is_freed_synchronously = false;  // only a free that waits for the device can unmap it
  bool is_slab = false;                 // a pool holds it
  bool is_usable = true;       // false for a mapping, which may have no access yet, and for another process's block
  int32_t stream = kNone;      // that it was allocated on
  CUevent poisoned = nullptr;  // while its poison may still be on its way
};

// Get it with state<Blocks>(lock).
class Blocks {
 public:
  void add(const Block& block, bool in_pool);
  void remove(uint64_t start, uint64_t size, bool in_pool);
  // The innermost block at an address: a slab where no block of its pool is.
  Block* find(uint64_t address);
  // Whether the program has any bytes in this range.
  bool has_bytes_in(uint64_t start, uint64_t end) const;

 private:
  std::map<uint64_t, Block> levels_[2];  // CUDA's, then the pools'
};

std::optional<Block> block_at(uint64_t address);

}  // namespace allotrace::deep
