// The monotonic clock, for a caller that reads it at every event.
//
// The system's own function waits for all earlier instructions, and so for each of their cache misses. Where the system
// keeps time by the processor's counter, we ask it once a millisecond, and go by the counter in between.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>

#include "recorder/inlining.hpp"

namespace allotrace {

inline int64_t clock_ns(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * int64_t{1000000000} + now.tv_nsec;
}

class Clock {
 public:
  // In nanoseconds. It is up to about a microsecond behind CLOCK_MONOTONIC.
  int64_t now() {
    if (!span_.load(std::memory_order_acquire)) return ask();
    const uint64_t anchor = anchor_.load(std::memory_order_acquire), count = counter();
    if (count - anchor >= span_.load(std::memory_order_relaxed)) return ask();
    return offset_.load(std::memory_order_relaxed) + scaled(count);
  }

 private:
  static uint64_t counter() {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
  }
  int64_t scaled(uint64_t count) const { return static_cast<unsigned __int128>(count) * rate_ >> 32; }
  ALLOTRACE_COLD int64_t ask();
  void measure_rate(uint64_t count, int64_t time);

  std::atomic<uint64_t> anchor_{0};  // the count when the system was last asked
  std::atomic<uint64_t> span_{0};    // for how many counts its answer serves; 0 until the rate is known
  std::atomic<int64_t> offset_{0};
  uint64_t rate_ = 0;  // nanoseconds for 2^32 counts
  std::atomic<bool> is_taken_{false};
  uint64_t first_count_ = 0;
  int64_t first_time_ = 0;
};

}  // namespace allotrace
