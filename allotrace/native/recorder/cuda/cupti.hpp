// Our subscription to CUPTI's callbacks.
#pragma once

#include <string>

namespace allotrace {

// Where to look for CUPTI if the program has not loaded it: paths joined by colons.
void set_cupti_paths(const std::string& paths);

// If it cannot, says why, and the recording goes on with the pools alone.
void subscribe();
void unsubscribe();
bool is_subscribed();
// Null if CUPTI is not loaded, or lacks it.
void* cupti_function(const char* name);

// Frameworks collect the last error after every launch, so we listen to that only once some call has failed.
void watch_last_error();

}  // namespace allotrace
