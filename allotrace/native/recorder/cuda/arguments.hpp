// Finds the pointers among a kernel's arguments, and in the data of an upload.
#pragma once

#include "driver.hpp"
#include "tensor_lists.hpp"

namespace allotrace {

// Fills the launch's label, pointers and value. `symbol` may be null.
void scan_launch(Thread& thread, Event& launch, CUfunction function, const char* symbol, Grid grid, void** parameters,
                 void** extra);

// Whether a word could be an address of ordinary host memory.
bool may_be_host_address(uint64_t word);

// Function handles are reused after their module is unloaded.
void forget_kernels();

// For a copy that succeeded, so that its source is known to be readable. Returns whether it found any pointer.
bool scan_upload(Event& copy);

// An address has gone into a tensor map, which any later kernel may be given. This thread's next launch lists it, as a
// word that proves no use.
void carry_to_next_launch(Thread& thread, uint64_t address);

}  // namespace allotrace
