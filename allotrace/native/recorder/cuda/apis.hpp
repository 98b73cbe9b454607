// The table of CUDA's calls. CUPTI and the Sanitizer API number them alike, and pass the same parameters.
#pragma once

#include <cupti_callbacks.h>

#include "recorder/thread.hpp"

namespace allotrace {

// Fills the table, once. `name_of` gives null for an id that is not in use.
void describe_apis(const char* (*name_of)(bool is_runtime, CUpti_CallbackId id));

// A source of callbacks switches on those that `enable` is given, and passes each to `on_call`.
using EnableCall = void (*)(bool is_runtime, CUpti_CallbackId id);
void start_listening(EnableCall enable);
void stop_listening();
bool is_subscribed();
void on_call(Thread& thread, bool is_runtime, CUpti_CallbackId id, const CUpti_CallbackData& data);

// Frameworks collect the last error after every launch, so we listen to that only once some call has failed.
ALLOTRACE_APART void watch_last_error();

}  // namespace allotrace
