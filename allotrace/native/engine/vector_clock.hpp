// Sparse vector clocks. A track is the sequence of work on one stream; a tick is an event's number plus one, so ticks
// rise on every track.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "tables.hpp"

namespace allotrace {

using TrackId = int32_t;
using Tick = int64_t;

struct Stamp {
  TrackId track = kNone;
  Tick tick = 0;
};

// Sorted by track, and shared between a track and the events recorded on it. It leaves out whatever the host already
// knew to be finished, since that precedes all later work; so it stays short however many streams there have been.
// One is copied for most events, and a pass has one thread, so it does without std::shared_ptr's atomic counts.
class Clock {
 public:
  Clock() = default;
  explicit Clock(std::vector<Stamp> stamps) : shared_(new Shared{std::move(stamps)}) {}
  Clock(const Clock& other) : shared_(other.shared_) {
    if (shared_) ++shared_->owners;
  }
  Clock(Clock&& other) noexcept : shared_(std::exchange(other.shared_, nullptr)) {}
  Clock& operator=(Clock other) noexcept { return std::swap(shared_, other.shared_), *this; }
  ~Clock() {
    if (shared_ && !--shared_->owners) destroy(shared_);
  }

  explicit operator bool() const { return shared_; }
  const std::vector<Stamp>* operator->() const { return &shared_->stamps; }

 private:
  struct Shared {
    std::vector<Stamp> stamps;
    size_t owners = 1;
  };
  [[gnu::noinline]] static void destroy(Shared* shared) { delete shared; }

  Shared* shared_ = nullptr;
};

// A moment on a track, with all that is known to precede it.
struct Point {
  Stamp own;
  Clock learned;

  bool follows(Stamp other) const {
    if (other.track == own.track) return other.tick <= own.tick;
    if (!learned) return false;
    const auto found = std::lower_bound(learned->begin(), learned->end(), other.track,
                                        [](const Stamp& stamp, TrackId track) { return stamp.track < track; });
    return found != learned->end() && found->track == other.track && other.tick <= found->tick;
  }

  template <class Visit>
  void each(Visit&& visit) const {
    if (own.track != kNone) visit(own);
    if (learned) std::for_each(learned->begin(), learned->end(), visit);
  }
};

// Makes `point` follow all of `others`. `is_finished(stamp)` says what may be left out.
template <class Finished>
void join(Point& point, const Point* others, size_t count, Finished&& is_finished) {
  std::vector<Stamp> stamps;
  const auto keep = [&](Stamp stamp) {
    if (stamp.track != point.own.track && !is_finished(stamp)) stamps.push_back(stamp);
  };
  for (const Point* other = others; other != others + count; ++other) {
    // To follow a moment is to follow all that it did.
    if (other->own.track == kNone || !(point.follows(other->own) || is_finished(other->own))) other->each(keep);
  }
  if (stamps.empty()) return;
  const auto latest_first = [](Stamp a, Stamp b) { return a.track != b.track ? a.track < b.track : a.tick > b.tick; };
  std::sort(stamps.begin(), stamps.end(), latest_first);
  const size_t fresh = stamps.size();
  Point{{}, point.learned}.each(keep);
  std::inplace_merge(stamps.begin(), stamps.begin() + fresh, stamps.end(), latest_first);
  stamps.erase(std::unique(stamps.begin(), stamps.end(), [](Stamp a, Stamp b) { return a.track == b.track; }),
               stamps.end());
  point.learned = Clock(std::move(stamps));
}

}  // namespace allotrace
