#pragma once

namespace allotrace {

// The first item, in steps of `kStep`, for which `stops` is true. There must be one, and none beyond it is read.
//
// A processor predicts the program's branches by the last two hundred jumps or so, and a jump for each frame of a stack
// would wipe out that record. This makes one for eight.
template <int kStep, class Item, class Stops>
const Item* first_where(const Item* item, Stops stops) {
  for (;;) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i, item += kStep) {
      if (__builtin_expect(stops(item), 0)) return item;
    }
  }
}

}  // namespace allotrace
