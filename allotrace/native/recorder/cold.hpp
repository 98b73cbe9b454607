#pragma once

// For a function that few events need. The others' code then lies together, in fewer cache lines and pages.
#define ALLOTRACE_COLD __attribute__((noinline, cold))

// For a few instructions that every event needs several times. In a large caller the compiler would leave the call.
#define ALLOTRACE_INLINE inline __attribute__((always_inline))
