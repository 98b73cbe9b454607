// A thread of the recorder's own, which nobody joins.
#pragma once

#include <pthread.h>
#include <signal.h>

namespace allotrace {

inline bool start_background_thread(void* (*work)(void*), void* argument) {
  sigset_t all, before;  // the program's signals are not for this thread
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const bool has_started = !pthread_create(&thread, nullptr, work, argument);
  if (has_started) pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return has_started;
}

}  // namespace allotrace
