// The lock that every event takes. It is held briefly, except while the journal grows or is put back.
//
// std::mutex needs an atomic instruction to let go as well, which waits for every store of the event to reach the
// cache. This one wakes nobody, so a plain store will do, and whoever waits for long sleeps between tries.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <ctime>

#include "recorder/inlining.hpp"

namespace allotrace {

class SpinLock {
 public:
  void lock() {
    if (!try_lock()) wait();
  }
  bool try_lock() { return !is_held_.exchange(true, std::memory_order_acquire); }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  static constexpr int kSpins = 10000;  // a few microseconds
  static constexpr timespec kNap{0, 20000};

  ALLOTRACE_COLD void wait() {
    const int saved_errno = errno;
    for (int spins = kSpins; is_held_.load(std::memory_order_relaxed) || !try_lock();) {
      // nanosleep() would act on a pthread_cancel.
      spins ? --spins : syscall(SYS_nanosleep, &kNap, nullptr);
    }
    errno = saved_errno;
  }

  std::atomic<bool> is_held_{false};
};

}  // namespace allotrace
