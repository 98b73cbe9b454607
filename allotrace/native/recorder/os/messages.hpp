#pragma once

#include <string>

namespace allotrace {

// Prints one line on stderr, with its control characters spelled out.
void say(const std::string& message);

}  // namespace allotrace
