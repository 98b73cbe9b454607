#pragma once

// For a function that few events need. The others' code then lies together, in fewer cache lines and pages.
#define ALLOTRACE_COLD __attribute__((noinline, cold))

// For a function that an ordinary event does not need, but some programs or modes call all the time.
#define ALLOTRACE_APART __attribute__((noinline))

// For where an event's work begins, or a large part of it that several kinds share. All that it calls is compiled into
// it, unless that has one of these three marks, and the linker puts these functions side by side.
#define ALLOTRACE_HOT __attribute__((hot, flatten, noinline))

// For a few instructions that every event needs several times. In a large caller the compiler would leave the call.
#define ALLOTRACE_INLINE inline __attribute__((always_inline))
