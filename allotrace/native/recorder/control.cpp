// The recorder's C interface. hooks/native.py declares it for Python; the driver calls InitializeInjection.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "recorder/adaptors/pools.hpp"
#include "recorder/cuda/cupti.hpp"
#include "recorder/cuda/driver.hpp"
#include "recorder/deep/deep.hpp"
#include "recorder/kernels/kernels.hpp"

namespace allotrace {
namespace {

std::atomic<bool> wants_cupti{false}, was_started{false};

void listen() {
  if (!kernels::subscribe()) subscribe();
}

void finish_watching() { deep::finish(), kernels::finish(); }

// For the adaptors that are written in Python.
PoolCall python_call(int pool, bool allocates, uint64_t address, uint64_t size, int64_t stream) {
  static Name allocate("pool allocate"), free("pool free");
  PoolCall call{int16_t(pool), allocates ? allocate : free, address, size, {}};
  if (stream >= 0) call.stream = reinterpret_cast<const void*>(stream);
  call.is_from_python = true;
  return call;
}

// A program with no Python of ours learns of the run from the environment; see hooks/environment.py.
void start_from_environment() {
  const char *mode = std::getenv("ALLOTRACE"), *run = std::getenv("ALLOTRACE_RUN");
  char id[64];
  int leader = 0, target = 0;
  if (!mode || !run || std::sscanf(run, "%63[^:]:%d:%n", id, &leader, &target) != 2 || !target) return;
  const std::string_view word = mode;
  if (word != "1" && word != "deep" && word != "kernels" && word != "pools") return;
  if (const char* paths = std::getenv("ALLOTRACE_CUPTI")) set_cupti_paths(paths);
  Recorder::get().note("run", id, true);
  wants_cupti = word != "pools";
  const char* python = std::getenv("ALLOTRACE_PYTHON");
  const bool is_main = leader > 0 ? leader == getpid() : -leader == getppid();
  Recorder::get().start(run + target, is_main, false, python ? python : "");
  deep::set_enabled(word == "deep");
  if (const char* library = std::getenv("ALLOTRACE_SANITIZER"); library && word == "kernels") kernels::ask_for(library);
  if (const char* why = std::getenv("ALLOTRACE_UNWATCHED")) Recorder::get().note("notice", why);
  std::atexit([] {
    finish_watching();
    Recorder::get().stop();
  });
}

}  // namespace

void start_if_asked() {
  if (!was_started.exchange(true)) start_from_environment();
}

// The driver calls this inside cuInit, because CUDA_INJECTION64_PATH names this library.
ALLOTRACE_EXPORT int InitializeInjection() {
  Recorder::get().set_cuda_started();
  start_if_asked();
  hook([](Thread&) {
    find_driver();
    if (wants_cupti) listen();
    look_for_new_resources();
    deep::try_counters();
  });
  return 1;
}

// `cupti_paths` is null to record the pools alone. A late recording subscribes now, and any other when CUDA starts.
ALLOTRACE_EXPORT int allotrace_start(const char* target, int is_main, int late, const char* cupti_paths,
                                     const char* python) {
  was_started = true;
  if (!Recorder::get().start(target, is_main, late, python)) return 0;
  wants_cupti = cupti_paths;
  if (cupti_paths) set_cupti_paths(cupti_paths);
  if (late && cupti_paths) {
    hook([](Thread&) {
      listen();
      find_driver();
    });
  }
  return 1;
}

// Copies the journal's path, which is empty if no journal was made. At exit we stay subscribed: other threads may be
// inside CUPTI, and it may be half torn down.
ALLOTRACE_EXPORT void allotrace_stop(int at_exit, char* path, int size) {
  finish_watching();
  std::snprintf(path, size, "%s", Recorder::get().stop().c_str());
  if (!at_exit) unsubscribe();
}

// For the recording that has just been started.
ALLOTRACE_EXPORT void allotrace_enable_deep() { deep::set_enabled(true); }

// For the next recording. False if it is too late: code can be patched only for a subscriber that came before CUDA.
ALLOTRACE_EXPORT int allotrace_ask_for_kernels(const char* library) {
  if (!kernels::can_subscribe()) return 0;
  return kernels::ask_for(library), 1;
}

ALLOTRACE_EXPORT int allotrace_is_on() { return Recorder::get().is_on(); }

ALLOTRACE_EXPORT void allotrace_journal_path(char* path, int size) {
  std::snprintf(path, size, "%s", Recorder::get().journal_path().c_str());
}

ALLOTRACE_EXPORT void allotrace_note(const char* key, const char* value, int lasting) {
  Recorder::get().note(key, value, lasting);
}

ALLOTRACE_EXPORT void allotrace_notice(const char* message) { Recorder::get().notice(message); }

// About the latest event. `texts` ends in a null.
ALLOTRACE_EXPORT void allotrace_add_record(const char* table, const char* record, int size, const char** texts) {
  std::vector<std::string_view> words;
  while (*texts) words.emplace_back(*texts++);
  Recorder::get().add_record(table, {record, size_t(size)}, words);
}

// This thread's events from now on repeat that row of another trace.
ALLOTRACE_EXPORT void allotrace_set_origin(int row) { Thread::get().origin = row; }

ALLOTRACE_EXPORT int allotrace_watch_rmm() { return look_for_new_resources(); }

ALLOTRACE_EXPORT int allotrace_pool(const char* library, const char* kind, uint64_t instance) {
  return Recorder::get().pool(library, kind, instance);
}

// This thread's CUDA calls are attributed to that pool from now on. Returns the previous one.
ALLOTRACE_EXPORT int allotrace_set_active_pool(int pool) { return std::exchange(Thread::get().within, pool); }

// A negative stream is none.
ALLOTRACE_EXPORT void allotrace_pool_alloc(int pool, uint64_t address, uint64_t size, int64_t stream, int result) {
  hook([&](Thread& thread) { log_pool_alloc(thread, python_call(pool, true, address, size, stream), result); });
}

// With `stays_open`, the free lasts until allotrace_pool_freed, and takes in the pool's own calls.
ALLOTRACE_EXPORT void allotrace_pool_free(int pool, uint64_t address, uint64_t size, int64_t stream, int stays_open) {
  hook([&](Thread& thread) {
    const PoolCall call = python_call(pool, false, address, size, stream);
    stays_open ? begin_pool_event(thread, thread.open_free, Op::Free, call) : log_pool_event(thread, Op::Free, call);
  });
}

ALLOTRACE_EXPORT void allotrace_pool_freed() {
  hook([](Thread& thread) { Recorder::get().finish(thread.open_free, 0, thread.epoch); });
}

}  // namespace allotrace
