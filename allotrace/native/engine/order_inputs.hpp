// The tables that the order pass reads. Between two windows of a long trace they are replaced.
#pragma once

#include "vector_clock.hpp"

namespace allotrace {

struct OrderInputs {
  Columns events;
  View<int64_t> numbers;  // each row's event number; empty if that is the row
  View<Block> blocks;
  View<Handover> handovers;
  View<Extent> extents;
  View<BlockId> target;
  View<Access> accesses;
  View<Strides> strides;
  Row* done;  // an output: for each piece of work, the row at which the host learned that it had finished

  Tick tick_of(Row row) const { return (numbers.count ? numbers[row] : row) + 1; }
};

}  // namespace allotrace
