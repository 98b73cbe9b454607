// The trace's vocabulary, and questions about it that both libraries ask.
#pragma once

#include "generated/schema.hpp"

namespace allotrace {

inline bool is_page_locked(Memory memory) { return memory == Memory::Pinned || memory == Memory::Registered; }
inline bool is_host(Memory memory) { return is_page_locked(memory) || memory == Memory::Pageable; }

// The end of a range, held at the top of the address space when a wild size would wrap round.
inline uint64_t end_of(uint64_t start, uint64_t size) { return start + size < start ? UINT64_MAX : start + size; }

}  // namespace allotrace
