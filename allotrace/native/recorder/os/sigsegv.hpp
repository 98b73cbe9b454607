// Our handler for SIGSEGV. A fault that is not ours goes to whoever would have had it.
#pragma once

#include <cstdint>

#include "modules.hpp"

namespace allotrace {

struct Fault {
  uintptr_t address, instruction;
  bool writes;  // false where the processor does not say

  bool is_in_driver() const;
};

// `handle` returns whether the instruction can be tried again. `leave` is called before a fault is passed on.
void catch_faults(bool (*handle)(const Fault&), void (*leave)());

// The runtime follows a stream's handle before it tells CUPTI of the call, so a crash on a destroyed one would leave no
// event. This watches for that, unless the program has a handler of its own.
void watch_destroyed_stream(const void* handle);

}  // namespace allotrace
