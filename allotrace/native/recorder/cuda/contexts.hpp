// What the modes that run work of their own keep in each of the program's contexts.
#pragma once

#include <map>
#include <memory>

#include "driver.hpp"

namespace allotrace {

// Host memory that the device can reach. It is ours, so it outlasts its context, and it is never given back.
struct MappedMemory {
  char *on_host = nullptr, *on_device = nullptr;
  explicit operator bool() const { return on_host; }
};

// Zeroed, and empty if CUDA refuses. `flags` are more of cuMemHostRegister's.
MappedMemory map_to_device(size_t bytes, unsigned flags = 0);

// One `Kept` for each context, by its id, which is never reused. A dead context's stays, with its unread answers.
template <class Kept>
class PerContext {
 public:
  // The current context's. If its `set_up` fails, the result is null from then on, and `refusal` is said.
  static Kept* current(const char* refusal) {
    unsigned long long context;
    if (driver().cuCtxGetId(nullptr, &context)) return nullptr;
    const std::lock_guard lock(all().mutex_);
    const auto [entry, is_new] = all().by_context_.try_emplace(context);
    if (is_new && !(entry->second = std::make_unique<Kept>())->set_up()) {
      entry->second.reset();
      Recorder::get().notice(refusal);
    }
    return entry->second.get();
  }

  template <class Visit>
  static void for_each(Visit visit) {
    const std::lock_guard lock(all().mutex_);
    for (const auto& entry : all().by_context_) {
      if (entry.second) visit(*entry.second);
    }
  }

 private:
  static PerContext& all() {
    static auto* const instance = new PerContext;
    return *instance;
  }

  std::mutex mutex_;
  std::map<unsigned long long, std::unique_ptr<Kept>> by_context_;
};

}  // namespace allotrace
