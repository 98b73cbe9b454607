// Our subscription to CUPTI's callbacks.
#pragma once

#include <string>

#include "apis.hpp"

namespace allotrace {

// Where to look for CUPTI if the program has not loaded it: paths joined by colons.
void set_cupti_paths(const std::string& paths);

// Loads CUPTI and fills the table of calls with its names, without subscribing.
bool load_cupti();

// If it cannot, says why, and the recording goes on with the pools alone.
void subscribe();
void unsubscribe();
// Null if CUPTI is not loaded, or lacks it.
void* cupti_function(const char* name);

}  // namespace allotrace
