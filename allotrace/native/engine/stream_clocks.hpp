// CUDA's order: what each stream's next work will follow, and what the host knows to be finished.
//
// All host threads share one clock, because their locks and queues are invisible to us. That can hide a race between
// two threads, and never invents one.
#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "vector_clock.hpp"

namespace allotrace {

using CaptureId = int32_t;

struct Lane {
  Point now;
  int16_t device = 0;
  bool is_legacy = false, is_blocking = true;
  CaptureId capture = kNone;                    // captured work gets lanes of its own, which the host never waits for
  bool is_busy = false, awaits_legacy = false;  // whether it is in its device's lists
  Tick floor = 0;                               // of the last barrier that it has joined
  std::vector<Row> unfinished;
  size_t finished = 0;
};

class Timeline {
 public:
  // `done[row]` receives the row at which the host learned that this work had finished.
  explicit Timeline(Row* done) : done_(done) {}

  void create_stream(int32_t stream, int16_t device, uint32_t flags);
  void destroy_stream(int32_t stream);
  LaneId lane_of(int32_t stream, int16_t device);
  const Lane& lane(LaneId id) const { return *lanes_[id]; }

  // Puts an action on a lane, after all that CUDA orders before it without being asked. Returns where it stands.
  const Point& act(LaneId id, Row row, bool is_work = false);
  void wait(LaneId id, const Point& point);
  // What an action on the lane would follow, if there were one now. It is for asking `precedes`, not for waiting on.
  Point next_on(LaneId id) const;

  // All the work so far, on one device or (kNone) on every one.
  Point everything(int device);
  // All later work on the device, or on every one, follows `point`.
  void barrier(int device, const Point& point, Row row);

  void host_learns(const Point& point, Row row);
  bool is_finished(Stamp stamp) const { return stamp.tick <= host_[stamp.lane]; }
  bool precedes(Stamp stamp, const Point& point) const { return is_finished(stamp) || point.follows(stamp); }

  void begin_capture(int32_t stream, int16_t device, CaptureId capture);
  void end_capture(CaptureId capture);

 private:
  struct Device {
    LaneId legacy = kNone;
    std::vector<LaneId> busy;             // may have work that the host does not know to be finished
    std::vector<LaneId> awaiting_legacy;  // blocking lanes that have acted since the legacy lane last did
    std::deque<LaneId> retired[2];        // of destroyed streams, oldest first: non-blocking, then blocking
    Point floor;
    Tick floor_tick = 0;
  };

  struct Recent {
    int32_t stream = kNone;
    LaneId lane = kNone;
  };

  // Spares most events a lookup in `streams_`.
  Recent& recent(int32_t stream) { return recent_[static_cast<uint32_t>(stream) % std::size(recent_)]; }
  LaneId add_lane(int16_t device);
  LaneId spare_lane(int16_t device, bool is_blocking);
  Device& device(int index);
  void follow(Point& point, const Point* others, size_t count) const;
  void follow_implicit(const Lane& lane, Point& point) const;

  Row* const done_;
  std::vector<std::unique_ptr<Lane>> lanes_;  // references to them outlive the adding of more
  std::vector<Tick> host_;
  std::vector<Device> devices_;
  std::unordered_map<int32_t, LaneId> streams_, capturing_;
  Recent recent_[256];
};

}  // namespace allotrace
