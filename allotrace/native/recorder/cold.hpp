#pragma once

// For a function that few events need. The others' code then lies together, in fewer cache lines and pages.
#define ALLOTRACE_COLD __attribute__((noinline, cold))
