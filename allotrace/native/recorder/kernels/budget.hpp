// Which launches are watched. A program is watched whole until that has taken a few seconds, and from then on for a
// share of its time.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_set>

namespace allotrace::kernels {

using Nanoseconds = int64_t;
constexpr Nanoseconds kMillisecond = 1'000'000, kSecond = 1000 * kMillisecond;
Nanoseconds now();

// Of a kernel or a graph.
struct History {
  bool is_own = false;     // not a library's
  bool is_chosen = false;  // by ALLOTRACE_KERNELS, which chooses all when it is not set
  Nanoseconds last_watched = 0, cost = kMillisecond;
  std::unordered_set<uint64_t> shapes;  // that have been watched
};

// `choice` is ALLOTRACE_KERNELS: empty for the budget, `all`, or patterns of names.
void start_budget(const std::string& choice);
bool has_budget();
bool is_chosen(const char* name);

bool should_watch(const History& history, uint64_t shape, bool is_patched);
bool can_prepare_capture();

// The device's time is known only later, so the last launch's stands in for it. Returns what `settle` is to be given.
Nanoseconds count_watched(History& history, uint64_t shape);
void settle(History& history, Nanoseconds expected, Nanoseconds taken);

// Charges the host's time, for as long as it lives.
class Charged {
 public:
  Charged() = default;
  Charged(const Charged&) = delete;
  ~Charged();

 private:
  const Nanoseconds began_ = now();
};

}  // namespace allotrace::kernels
