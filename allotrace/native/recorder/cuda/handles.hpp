// Ids for streams, events and graphs. CUDA gives a destroyed object's handle to the next one, so a handle keeps its id
// until it is created again: a use after the destroy then shows as a use of the old id.
#pragma once

#include "driver.hpp"

namespace allotrace {

// `per_thread`: the call came through an entry point for which handle 0 is the per-thread stream.
int32_t stream_id(Thread& thread, const void* handle, bool per_thread = false);
void set_stream(Event& event, Thread& thread, const void* handle, bool per_thread = false);
int32_t event_id(Thread& thread, const void* handle);
int32_t graph_id(const void* handle);

int32_t new_stream_id(const void* handle);
int32_t new_event_id(const void* handle);
int32_t new_graph_id(const void* handle);

// The driver made a stream, perhaps by a way that has no callback of its own.
ALLOTRACE_APART void announce_stream(const void* handle);

}  // namespace allotrace
