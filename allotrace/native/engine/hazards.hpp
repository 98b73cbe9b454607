// Keeps each block's unfinished accesses, and lists the pairs that nothing orders.
#pragma once

#include <map>

#include "overlap.hpp"
#include "stream_clocks.hpp"
#include "tables.hpp"

namespace allotrace {

class Hazards {
 public:
  Hazards(const OrderInputs& in, const StreamClocks& clocks);

  // Call this with each window's inputs in place. `carried` are the pairs that earlier windows left.
  void begin_window(const View<Pair>& carried);
  // Forgets what the host knows to be finished.
  void end_window();
  void visit(References& references);

  // `at` is where the block is valid from; `ordered` if CUDA itself makes it no earlier than that.
  void allocate(BlockId block, Row row, const Point& at, bool ordered);
  void access(int32_t index, Row row, const Point& at);
  // The host is done before any later work begins, so this is checked and not kept.
  void host_access(int32_t index, Row row) { check_races(state_of(accesses_[index].block), index, row, {}); }
  // `at` is where the allocator takes the block back; null if it waits for all work.
  void release(BlockId block, Row row, const Point* at);
  // Captured work is compared only within its capture.
  void end_capture(CaptureId capture);

  // A wait that we cannot pair may order anything that comes before it ends.
  void unknown_wait(Stamp wait) { unknown_waits_[wait.track].push_back(wait.tick); }
  void unknown_sync(Row row) { unknown_until_ = in_.tick_of(row); }
  void unknown_in_capture(CaptureId capture, Row row) { unknown_captured_until_[capture] = in_.tick_of(row); }

  std::vector<Pair> pairs;

 private:
  struct Use {
    Tick tick;
    int32_t access;  // kNone for a stream-ordered allocation
    Row row;         // where it ran
  };

  struct TrackUses {
    TrackId track;
    std::vector<Use> uses;  // oldest first
  };

  struct Inherited {
    TrackId track;
    Use use;
    bool before_allocation;
  };

  struct State {
    std::vector<TrackUses> tracks;
    std::vector<Inherited> inherited;  // what every use must follow: the allocation, and earlier tenants' last uses
    Tick last_write = 0;
    TrackId follows_inherited = kNone;  // a track that is known to follow all of those
  };

  void check_inherited(State& state, int32_t index, Row row, const Point& at);
  void check_races(State& state, int32_t index, Row row, const Point& at);
  void remember(State& state, int32_t index, Row row, const Point& at);
  void inherit(BlockId tenant, BlockId previous, Row row, const Point& at);
  void expose(Row row, const Point& at);
  State& state_of(BlockId block) { return *states_[slots_[block] ? slots_[block] : slots_[block] = new_slot()]; }
  int32_t new_slot();
  void forget(BlockId block);
  Pair& add(Hazard hazard, BlockId block, Use first, int32_t second, Row second_row);

  const OrderInputs& in_;
  const Columns& e_;
  const View<Block>& blocks_;
  const View<Handover>& handovers_;
  const View<Access>& accesses_;
  const View<Strides>& strides_;
  const StreamClocks& clocks_;

  std::vector<int32_t> slots_;                              // for each block, its place in `states_`, or 0
  std::vector<std::pair<BlockId, int32_t>> carried_slots_;  // the same between two windows
  std::vector<std::unique_ptr<State>> states_;
  std::vector<std::vector<Use>> spare_uses_;
  std::vector<int32_t> spare_slots_;
  std::vector<int32_t> pending_tenants_;  // how many tenants have yet to take over each block's bytes
  int64_t next_handover_ = 0;
  std::map<CaptureId, std::vector<BlockId>> captured_;
  // By pool and stream: the Free pairs since that stream last allocated from it.
  std::map<std::pair<int16_t, int32_t>, std::vector<std::pair<int32_t, Stamp>>> unexposed_;
  std::map<TrackId, std::deque<Tick>> unknown_waits_;
  Tick unknown_until_ = 0;
  std::map<CaptureId, Tick> unknown_captured_until_;
};

}  // namespace allotrace
