#include "clock.hpp"

#include <fstream>
#include <string>

namespace allotrace {
namespace {

constexpr int64_t kSpan = 1'000'000, kMeasuringTime = 50'000'000;  // ns
constexpr uint64_t kLongestReading = 10'000;                       // counts; a longer one was interrupted

// Linux goes by the counter only if its rate is constant and it is the same on every core.
bool is_counter_sound() {
  std::string source;
  std::ifstream("/sys/devices/system/clocksource/clocksource0/current_clocksource") >> source;
  return source == "tsc";
}

const bool counter_is_sound = is_counter_sound();

}  // namespace

int64_t Clock::ask() {
  if (!counter_is_sound) return clock_ns(CLOCK_MONOTONIC);
  const uint64_t before = counter();
  const int64_t time = clock_ns(CLOCK_MONOTONIC);
  const uint64_t count = counter();
  if (count - before > kLongestReading || is_taken_.exchange(true, std::memory_order_acquire)) return time;
  if (!rate_) measure_rate(count, time);
  if (rate_) {
    offset_.store(time - scaled(count), std::memory_order_relaxed);
    anchor_.store(count, std::memory_order_release);
    span_.store((kSpan << 32) / rate_, std::memory_order_release);
  }
  is_taken_.store(false, std::memory_order_release);
  return time;
}

// Over a short time, since the counter may go on while the machine sleeps and the clock does not.
void Clock::measure_rate(uint64_t count, int64_t time) {
  const int64_t passed = time - first_time_;
  if (passed > 20 * kMeasuringTime || count <= first_count_) {
    first_count_ = count, first_time_ = time;
  } else if (passed >= kMeasuringTime) {
    const uint64_t rate = (passed << 32) / (count - first_count_);
    rate_ = rate - rate / 1024;  // too slow on purpose, so that the system's next answer is no step back
  }
}

}  // namespace allotrace
