// The tables of analysis/model/blocks.py, which explains their fields.
#pragma once

#include "columns.hpp"

namespace allotrace {

struct ALLOTRACE_PACKED Block {
  Row alloc, free = kNone, reclaim = kNone;
  BlockId parent = kNone;
  uint8_t depth = 0;
  bool has_children = false;
  bool freed_by_call = false;
};

struct ALLOTRACE_PACKED Handover {
  BlockId tenant, previous;
};

}  // namespace allotrace
