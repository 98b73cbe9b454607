// The tables of analysis/access/accesses.py and analysis/access/happens_before.py, which explain their fields.
#pragma once

#include "columns.hpp"

namespace allotrace {

enum class Reach : uint8_t { Range, WholeRange, Exact, Covering, Base, SlicedBase, Interior, Unknown };
enum class Hazard : uint8_t { Data, Free, Alloc, Reuse };

struct ALLOTRACE_PACKED Access {
  Row row;
  BlockId block;
  uint64_t start, end;
  int32_t rows;  // index of its Rows, or kNone for a flat range
  Reach reach;
  bool writes;
  uint8_t trust;
};

// The bytes of a strided range, from its start.
struct ALLOTRACE_PACKED Rows {
  uint64_t width, height, depth, pitch, slice;
};

struct ALLOTRACE_PACKED Pair {
  Hazard hazard;
  BlockId block;
  int32_t first, second;      // accesses, or kNone
  Row first_row, second_row;  // for captured work, the launch of its graph
  bool order_unknown = false, exposed = false, before_allocation = false;
};

// Whether two accesses are known to share a byte.
bool overlap(const Access& a, const Access& b, const View<Rows>& strides);

}  // namespace allotrace
