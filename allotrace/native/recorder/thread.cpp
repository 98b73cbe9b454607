#include "thread.hpp"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>

namespace allotrace {

Thread& Thread::create() {
  static const pthread_key_t cleanup = [] {
    pthread_key_t made;
    pthread_key_create(&made, [](void* thread) {
      delete static_cast<Thread*>(thread);
      current_ = nullptr;
    });
    return made;
  }();
  pthread_setspecific(cleanup, current_ = new Thread);
  return *current_;
}

Thread& Thread::prepare() {
  const int saved_errno = errno;
  Thread& thread = current_ ? *current_ : create();
  if (const Epoch epoch = Recorder::get().epoch(); thread.epoch != epoch && !thread.busy) thread.begin(epoch);
  errno = saved_errno;
  return thread;
}

void Thread::begin(Epoch new_epoch) {
  epoch = new_epoch;
  id = syscall(SYS_gettid);
  calls = {};
  depth = 0;
  recent_stacks.clear();
  context = nullptr;
  legacy_streams.clear();
  own_streams.clear();
  spinning_query = {Op::Call, kNone};
  has_uncollected_error = false;
  torch_free = open_free = {};
}

void abandon(const char* why) noexcept {
  Recorder::get().abandon();
  std::fprintf(stderr, "allotrace: recording failed (%s). The program goes on, and its trace ends here.\n", why);
}

void init_event(Event& event, Thread& thread, Op op) {
  static_cast<EventSlot&>(event) = {};
  event.pointers.clear();
  event.shape.reset();
  event.place.clear();
  event.op = op;
  event.thread = thread.id;
  event.device = thread.device;
  event.origin = thread.origin;
  event.within = thread.within;
}

}  // namespace allotrace
