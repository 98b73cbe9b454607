// The watched launches of one context whose answers have not been read, and the memory that they use.
#pragma once

#include <deque>

#include "recorder/cuda/contexts.hpp"
#include "watch.hpp"

namespace allotrace::kernels {

class Queue {
 public:
  struct Entry;

  // The current context's; null if our kernels cannot run there.
  static Queue* current();
  // Writes the answers that have come, in every context. Returns whether any is still awaited.
  static bool collect_all();
  // Writes what is known of the launches that will never answer.
  static void give_up_all();

  // Queues the work that comes before the launch. Null if there is no room. Each must be followed by `end`.
  Entry* begin(Watched watched, const Event& launch);
  void end(Entry& entry, bool is_launched);

  CUstream own_stream() const { return stream_; }

  // Launches on one stream run in turn, and so can share one.
  struct Scratch {
    char* memory = nullptr;
    int32_t stream = kNone;
    int users = 0;
    bool is_open = false;  // a launch's `end` is still to come
  };

  struct Entry {
    enum class State { Open, Awaited, Read };
    Watched watched;
    CUstream stream = nullptr;
    Scratch* scratch = nullptr;
    State state = State::Open;
    bool is_reported = false;
  };

 private:
  friend PerContext<Queue>;
  bool set_up();
  bool collect();
  char* room_on_host(uint64_t bytes) const;
  Scratch* scratch_for(int32_t stream);
  Entry* admit(Watched& watched, const Event& launch);
  bool launch(CUfunction helper, Entry& entry, uint64_t items) const;

  CUstream stream_ = nullptr;
  CUfunction before_ = nullptr, after_ = nullptr;
  char *ring_ = nullptr, *ring_on_device_ = nullptr;
  uint64_t* hints_ = nullptr;
  std::mutex mutex_;
  std::deque<Scratch> scratches_;
  std::deque<Entry> entries_;  // in the ring's order
  std::atomic<bool> is_stuck_{false};
};

}  // namespace allotrace::kernels
