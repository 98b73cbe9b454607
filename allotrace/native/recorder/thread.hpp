// What the recorder keeps for each thread, and the guard that every hook begins with.
#pragma once

#include <array>
#include <exception>

#include "recorder.hpp"
#include "recorder/stacks/native_path.hpp"
#include "recorder/stacks/python_path.hpp"

namespace allotrace {

struct Api;

// A CUDA call that has begun and not yet returned.
struct OpenCall {
  Api* api = nullptr;
  arena::Vector<Event> events;  // kept between calls, so that their storage is reused
  size_t count = 0;
  int32_t stack = kNone;
  Generation stack_generation = 0;
  bool has_stack = false, has_native_frames = false;
  int16_t within = 0;
  bool failure_recorded = false;  // of a runtime call: by the driver call that it made
};

// What a thread's Python frames say of two code objects; see stacks/frames.hpp.
struct Callers {
  const void* self = nullptr;  // the first argument of the innermost call of one
  bool has_other = false;      // whether the other is being run too
};

struct Thread : arena::Resident {
  int32_t id = 0;
  Epoch epoch = 0;
  bool busy = false;  // inside a hook: CUDA calls made now are our own
  int& error_number = errno;

  // What most events need comes first, to share cache lines.
  int16_t within = 0;  // the pool whose code is running
  int16_t device = 0;
  int32_t origin = kNone;
  const void* context = nullptr;
  size_t depth = 0;                                        // of `calls`
  std::pair<Op, int32_t> spinning_query{Op::Call, kNone};  // the query that this thread is spinning on
  bool has_uncollected_error = false;                      // a runtime call failed, and the error is not yet collected
  bool took_slab = false;                                  // since a pool last answered a request
  arena::Vector<int32_t> legacy_streams, own_streams;      // by device
  std::vector<uint64_t> carried;                           // addresses that the next launch takes
  Callers callers;                                         // in the stack that was captured last
  FlatMap<int32_t> recent_stacks;                          // their ids, to spare the lock
  NativePaths paths;
  Event torch_free;  // kept until PyTorch says whether the block can be reused at once
  std::array<OpenCall, 4> calls;
  PythonPath python_path;

  std::array<std::pair<uint64_t, Memory>, 256> probed_pages{};

  struct {
    int depth = 0;  // of nested resource calls
    int prefetching = 0;
    bool is_in_pool = false;  // the innermost resource at work, adaptors aside, is a pool or an arena
    uint64_t failures = 0, instance = 0;
    const char* kind = nullptr;
    int16_t pool = 0;  // of the last resource called
  } rmm;

  // NVTX's, with their ids, by domain
  std::unordered_map<const char*, std::vector<std::pair<std::string, int64_t>>> pushed_ranges;

  Event open_free;  // of an adaptor written in Python

  ALLOTRACE_INLINE static Thread& get() {
    Thread* const thread = current_;
    return thread && thread->epoch == Recorder::get().epoch() ? *thread : prepare();
  }

 private:
  ALLOTRACE_COLD static Thread& prepare();
  static Thread& create();
  void begin(Epoch new_epoch);

  // A plain pointer, because libraries call CUDA from their own thread-local destructors, after ours would have run.
  static inline thread_local Thread* current_ = nullptr;
};

// Ends the recording after a fault of our own. The journal stays unsealed, so the trace says that it is incomplete.
ALLOTRACE_COLD void abandon(const char* why) noexcept;

// Runs a hook, unless recording is off or this thread is already in one. Nothing that it does shows in errno or
// unwinds into the program.
template <class Work>
void hook(Work&& work) noexcept {
  if (!Recorder::get().is_on()) return;
  Thread* thread = nullptr;
  int saved_errno = 0;
  try {
    thread = &Thread::get();
    if (thread->busy) return;
    thread->busy = true;
    saved_errno = thread->error_number;
    work(*thread);
  } catch (const std::exception& error) {
    abandon(error.what());
  }
  if (thread) thread->busy = false, thread->error_number = saved_errno;
}

// Starts the recording that the environment asks for, unless Python has seen to that.
void start_if_asked();

// Makes `event` a new one, by this thread.
void init_event(Event& event, Thread& thread, Op op);

}  // namespace allotrace
