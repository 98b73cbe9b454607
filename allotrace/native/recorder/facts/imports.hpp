// Redirects the calls that one binary makes to a function of another.
#pragma once

#include <string_view>

#include "recorder/os/modules.hpp"

namespace allotrace {

// Points the module's import of this symbol at `replacement`. Returns whether it has such an import.
bool redirect_import(const Module& module, std::string_view symbol, void* replacement);

}  // namespace allotrace
