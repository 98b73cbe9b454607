#include "thread.hpp"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>

namespace allotrace {
namespace {

// A plain pointer, because libraries call CUDA from their own thread-local destructors, after ours would have run.
thread_local Thread* current = nullptr;

pthread_key_t cleanup_key() {
  static const pthread_key_t key = [] {
    pthread_key_t made;
    pthread_key_create(&made, [](void* thread) {
      delete static_cast<Thread*>(thread);
      current = nullptr;
    });
    return made;
  }();
  return key;
}

}  // namespace

Thread& Thread::get() {
  Thread& thread = current ? *current : create();
  if (const Epoch epoch = Recorder::get().epoch(); thread.epoch != epoch && !thread.busy) thread.begin(epoch);
  return thread;
}

ALLOTRACE_COLD Thread& Thread::create() {
  pthread_setspecific(cleanup_key(), current = new Thread);
  return *current;
}

ALLOTRACE_COLD void Thread::begin(Epoch new_epoch) {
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
  event.place = {};
  event.op = op;
  event.thread = thread.id;
  event.device = thread.device;
  event.origin = thread.origin;
  event.within = thread.within;
}

}  // namespace allotrace
