#pragma once

#include "tables.hpp"

namespace allotrace {

// Whether two accesses are known to share a byte.
bool overlap(const Access& a, const Access& b, const View<Strides>& strides);

}  // namespace allotrace
