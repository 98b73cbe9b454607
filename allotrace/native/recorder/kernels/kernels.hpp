// The entry points of kernels mode, which watches kernels' loads and stores.
//
// As in a deep recording, our own CUDA calls are made inside a hook, and never enter the trace.
#pragma once

#include "recorder/cuda/driver.hpp"

namespace allotrace::kernels {

// For the next recording. `library` is the Sanitizer API's.
void ask_for(const std::string& library);
bool can_subscribe();
// Makes the Sanitizer API the source of callbacks, if kernels were asked for or it has been the source before.
bool subscribe();
bool is_enabled();

// The decoders tell which kernel an event of the open call launches, and which graph is instantiated or destroyed.
void note_kernel(size_t event, CUfunction function, CUgraphNode node = nullptr);
void note_instantiated(CUgraphExec executable, CUgraph graph);
void note_destroyed(CUgraph graph);

// Around each call of the driver's that has events.
ALLOTRACE_APART void before_call(Thread& thread, OpenCall& call);
ALLOTRACE_APART void after_call(Thread& thread, OpenCall& call, int result);

// A pool's allocation or free.
ALLOTRACE_APART void on_pool_event(const Event& event);

// Collects the outstanding results.
void finish();

}  // namespace allotrace::kernels
