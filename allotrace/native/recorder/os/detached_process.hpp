// Starts a process that the program does not notice.
#pragma once

#include <string>
#include <vector>

namespace allotrace {

// It is not the program's child, so no wait returns it and no SIGCHLD comes, and Ctrl-C does not reach it. Its stdin is
// `input`, opened for reading and writing, and it has no output. Returns an errno, or 0.
int start_detached(const std::vector<std::string>& command, const std::vector<std::string>& environment,
                   const std::string& input);

}  // namespace allotrace
