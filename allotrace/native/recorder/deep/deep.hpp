// The entry points of deep recording.
//
// Our own CUDA calls are made inside a hook, so they never enter the trace, and order is judged by the program's alone.
#pragma once

#include "recorder/thread.hpp"

namespace allotrace::deep {

void set_enabled(bool enabled);
bool is_enabled();

// Around each call of the driver's that has events.
ALLOTRACE_APART void before_call(Thread& thread, OpenCall& call);
ALLOTRACE_APART void after_call(Thread& thread, OpenCall& call, int result);

ALLOTRACE_APART void pool_allocated(Thread& thread, const Event& event);
ALLOTRACE_APART void pool_freeing(const Event& event);

// Unified memory's counters can be switched on only between the driver's start and its first context.
ALLOTRACE_APART void try_counters();

// Collects the probes' outstanding results, and unprotects the program's memory.
void finish();

}  // namespace allotrace::deep
