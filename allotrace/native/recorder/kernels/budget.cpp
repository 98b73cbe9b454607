#include "budget.hpp"

#include <cxxabi.h>
#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <sstream>
#include <vector>

#include "recorder/recorder.hpp"

namespace allotrace::kernels {
namespace {

constexpr Nanoseconds kWhole = 5 * kSecond;
constexpr int kShare = 6;  // after that, one part in this many of the time
// Credit does not pile up, so that no one step pays for a long quiet spell.
constexpr Nanoseconds kFull = 4 * kMillisecond;

// The credit that each kind of launch needs. Those that come first may run up a debt, which the others wait out.
constexpr Nanoseconds kForCapture = -kSecond, kForOwnNew = -50 * kMillisecond, kForNew = 0, kForOwn = kFull / 2;
constexpr Nanoseconds kOwnRest = kSecond / 4;
constexpr size_t kMaxShapes = 256;

struct Budget {
  std::mutex mutex;
  std::vector<std::string> patterns;
  bool is_sampling = false;
  Nanoseconds credit = kWhole, earned_until = 0;
  Nanoseconds round_began = 0, last_watched = 0;  // a round visits each library kernel once

  Nanoseconds credit_at(Nanoseconds time) {
    if (!is_sampling && credit < 0) is_sampling = true, earned_until = time;
    if (is_sampling) credit = std::min(kFull, credit + (time - earned_until) / kShare);
    earned_until = time;
    return credit;
  }
};

Budget& budget() {
  static auto* const instance = new Budget;
  return *instance;
}

}  // namespace

Nanoseconds now() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

void start_budget(const std::string& choice) {
  Budget& b = budget();
  const std::lock_guard lock(b.mutex);
  b.is_sampling = false, b.credit = kWhole, b.patterns.clear();
  std::istringstream words(choice);
  for (std::string word; std::getline(words, word, ',');) b.patterns.push_back(word == "all" ? "*" : "*" + word + "*");
}

bool has_budget() {
  const std::lock_guard lock(budget().mutex);
  return budget().patterns.empty();
}

bool is_chosen(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  const auto matches = [&](const std::string& pattern) {
    return !fnmatch(pattern.c_str(), plain ? plain.get() : name, 0);
  };
  const std::lock_guard lock(budget().mutex);
  return budget().patterns.empty() || std::any_of(budget().patterns.begin(), budget().patterns.end(), matches);
}

bool should_watch(const History& history, uint64_t shape, bool is_patched) {
  Budget& b = budget();
  const std::lock_guard lock(b.mutex);
  if (!b.patterns.empty()) return history.is_chosen;
  const Nanoseconds time = now(), credit = b.credit_at(time);
  if (!b.is_sampling) return true;
  if (!history.shapes.count(shape) && history.shapes.size() < kMaxShapes) {
    return credit >= (history.is_own ? kForOwnNew : kForNew);
  }
  if (is_patched && credit >= kForNew) return true;  // the patching has been paid for
  if (history.is_own) return credit >= kForOwn && time - history.last_watched > kOwnRest;
  if (credit == kFull && time - b.last_watched > kSecond) b.round_began = time;
  return credit == kFull && history.last_watched < b.round_began;
}

bool can_prepare_capture() {
  const std::lock_guard lock(budget().mutex);
  return !budget().patterns.empty() || budget().credit_at(now()) >= kForCapture;
}

Nanoseconds count_watched(History& history, uint64_t shape) {
  Budget& b = budget();
  const std::lock_guard lock(b.mutex);
  if (history.shapes.size() < kMaxShapes) history.shapes.insert(shape);
  history.last_watched = now();
  if (!history.is_own) b.last_watched = history.last_watched;
  b.credit -= history.cost;
  return history.cost;
}

void settle(History& history, Nanoseconds expected, Nanoseconds taken) {
  const std::lock_guard lock(budget().mutex);
  budget().credit -= (history.cost = taken) - expected;
}

Charged::~Charged() {
  const std::lock_guard lock(budget().mutex);
  budget().credit -= now() - began_;
}

}  // namespace allotrace::kernels
