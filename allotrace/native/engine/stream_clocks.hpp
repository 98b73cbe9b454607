// CUDA's order: what each stream's next work will follow, and what the host knows to be finished.
//
// All host threads share one clock, because their locks and queues are invisible to us. That can hide a race between
// two threads, and never invents one.
#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "order_inputs.hpp"
#include "references.hpp"

namespace allotrace {

using CaptureId = int32_t;

struct Track {
  Point now;
  int16_t device = 0;
  bool is_legacy = false, is_blocking = true;
  CaptureId capture = kNone;                    // captured work gets tracks of its own, which the host never waits for
  bool is_busy = false, awaits_legacy = false;  // whether it is in its device's lists
  Tick floor = 0;                               // of the last barrier that it has joined
  std::vector<Row> unfinished;
  size_t finished = 0;
};

class StreamClocks {
 public:
  explicit StreamClocks(const OrderInputs& in) : in_(in) {}

  // Stops waiting for the oldest unfinished work, if there is much.
  void trim();
  void visit(References& references);

  void create_stream(int32_t stream, int16_t device, uint32_t flags);
  void destroy_stream(int32_t stream);
  TrackId track_of(int32_t stream, int16_t device) {
    const auto [known, track] = recent(stream);
    return known == stream && track != kNone && !is_capturing() ? track : look_up(stream, device);
  }
  bool is_capturing() const { return !capturing_.empty(); }
  const Track& track(TrackId id) const { return *tracks_[id]; }

  // Puts an action on a track, after all that CUDA orders before it without being asked. Returns where it stands.
  const Point& act(TrackId id, Row row, bool is_work = false);
  void wait(TrackId id, const Point& point);
  // What an action on the track would follow, if there were one now. It is for asking `precedes`, not for waiting on.
  Point next_on(TrackId id) const;

  // All the work so far, on one device or (kNone) on every one.
  Point everything(int device);
  // All later work on the device, or on every one, follows `point`.
  void barrier(int device, const Point& point, Row row);

  void host_learns(const Point& point, Row row);
  void host_learns_everything(int device, Row row);
  bool is_finished(Stamp stamp) const { return stamp.tick <= host_[stamp.track]; }
  bool precedes(Stamp stamp, const Point& point) const { return is_finished(stamp) || point.follows(stamp); }

  void begin_capture(int32_t stream, int16_t device, CaptureId capture);
  void end_capture(CaptureId capture);

 private:
  struct Device {
    TrackId legacy = kNone;
    std::vector<TrackId> busy;             // may have work that the host does not know to be finished
    std::vector<TrackId> awaiting_legacy;  // blocking tracks that have acted since the legacy track last did
    std::deque<TrackId> retired[2];        // of destroyed streams, oldest first: non-blocking, then blocking
    Point floor;
    Tick floor_tick = 0;
  };

  struct Recent {
    int32_t stream = kNone;
    TrackId track = kNone;
  };

  // Spares most events a lookup in `streams_`.
  Recent& recent(int32_t stream) { return recent_[static_cast<uint32_t>(stream) % std::size(recent_)]; }
  TrackId look_up(int32_t stream, int16_t device);
  TrackId add_track(int16_t device);
  TrackId spare_track(int16_t device, bool is_blocking);
  Device& device(int index);
  // The points that all the work so far precedes.
  template <class Visit>
  void each_latest(int device, Visit visit);
  void follow(Point& point, const Point* others, size_t count) const;
  // Most often it has nothing to do, which this says without a call.
  void follow_implicit(const Track& track, Point& point) const {
    const Device& device = devices_[track.device];
    const bool meets_legacy = track.is_legacy ? !device.awaiting_legacy.empty() : track.is_blocking;
    if (track.capture == kNone && (meets_legacy || track.floor < device.floor_tick)) follow_device(track, point);
  }
  void follow_device(const Track& track, Point& point) const;

  const OrderInputs& in_;
  std::vector<std::unique_ptr<Track>> tracks_;  // references to them outlive the adding of more
  std::vector<Tick> host_;
  std::vector<Device> devices_;
  std::unordered_map<int32_t, TrackId> streams_, capturing_;
  Recent recent_[256];
};

}  // namespace allotrace
