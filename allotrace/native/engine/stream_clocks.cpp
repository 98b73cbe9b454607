#include "stream_clocks.hpp"

namespace allotrace {

TrackId StreamClocks::add_track(int16_t index) {
  Track& track = *tracks_.emplace_back(std::make_unique<Track>());
  track.now.own.track = tracks_.size() - 1;
  track.device = std::max<int16_t>(index, 0);
  device(track.device);
  host_.push_back(0);
  return track.now.own.track;
}

StreamClocks::Device& StreamClocks::device(int index) {
  if (devices_.size() <= static_cast<size_t>(index)) devices_.resize(index + 1);
  return devices_[index];
}

// Clocks hold a stamp for each unfinished track, so they would grow without end in a program that makes stream after
// stream and never syncs. Past a limit, a new stream continues the oldest destroyed one. That adds order, which can
// hide a race with so old a stream and cannot invent one.
TrackId StreamClocks::spare_track(int16_t index, bool is_blocking) {
  constexpr size_t kMaxRetired = 256;
  std::deque<TrackId>& retired = device(std::max<int16_t>(index, 0)).retired[is_blocking];
  const auto is_over = [&](TrackId id) { return is_finished(tracks_[id]->now.own); };
  if (retired.size() > kMaxRetired) {
    const auto latest = retired.end() - std::min(retired.size(), 2 * kMaxRetired);
    retired.erase(std::remove_if(latest, retired.end(), is_over), retired.end());
  }
  while (!retired.empty() && is_over(retired.front())) retired.pop_front();
  if (retired.size() <= kMaxRetired) return add_track(index);
  const TrackId oldest = retired.front();
  retired.pop_front();
  return oldest;
}

void StreamClocks::destroy_stream(int32_t stream) {
  const auto found = streams_.find(stream);
  if (found == streams_.end()) return;
  const Track& track = *tracks_[found->second];
  if (track.is_legacy || is_finished(track.now.own)) return;
  devices_[track.device].retired[track.is_blocking].push_back(found->second);
}

void StreamClocks::create_stream(int32_t stream, int16_t index, uint32_t flags) {
  const bool is_legacy = flags & flag::Legacy, is_blocking = !(flags & flag::NonBlocking);
  const TrackId id = streams_[stream] = is_legacy ? add_track(index) : spare_track(index, is_blocking);
  recent(stream) = {stream, id};
  Track& track = *tracks_[id];
  track.is_legacy = is_legacy;
  track.is_blocking = is_blocking;
  if (track.is_legacy) device(track.device).legacy = id;
}

TrackId StreamClocks::look_up(int32_t stream, int16_t index) {
  if (!capturing_.empty()) {
    if (const auto found = capturing_.find(stream); found != capturing_.end()) return found->second;
  }
  auto& [known, track] = recent(stream);
  if (known != stream || track == kNone) {
    const auto found = streams_.find(stream);
    known = stream, track = found != streams_.end() ? found->second : streams_[stream] = add_track(index);
  }
  return track;
}

void StreamClocks::follow(Point& point, const Point* others, size_t count) const {
  join(point, others, count, [this](Stamp stamp) { return is_finished(stamp); });
}

void StreamClocks::follow_device(const Track& track, Point& point) const {
  const Device& device = devices_[track.device];
  if (track.floor < device.floor_tick) follow(point, &device.floor, 1);
  if (track.is_legacy && !device.awaiting_legacy.empty()) {
    std::vector<Point> others;
    for (TrackId other : device.awaiting_legacy) others.push_back(tracks_[other]->now);
    follow(point, others.data(), others.size());
  } else if (!track.is_legacy && track.is_blocking && device.legacy != kNone) {
    follow(point, &tracks_[device.legacy]->now, 1);
  }
}

const Point& StreamClocks::act(TrackId id, Row row, bool is_work) {
  Track& track = *tracks_[id];
  follow_implicit(track, track.now);
  track.now.own.tick = in_.tick_of(row);
  if (track.capture != kNone) return track.now;
  Device& device = devices_[track.device];
  track.floor = device.floor_tick;
  if (track.is_legacy) {
    for (TrackId other : device.awaiting_legacy) tracks_[other]->awaits_legacy = false;
    device.awaiting_legacy.clear();
  } else if (track.is_blocking && !std::exchange(track.awaits_legacy, true)) {
    device.awaiting_legacy.push_back(id);
  }
  if (!std::exchange(track.is_busy, true)) device.busy.push_back(id);
  if (is_work) track.unfinished.push_back(row);
  return track.now;
}

void StreamClocks::wait(TrackId id, const Point& point) { follow(tracks_[id]->now, &point, 1); }

Point StreamClocks::next_on(TrackId id) const {
  Point point = tracks_[id]->now;
  follow_implicit(*tracks_[id], point);
  return point;
}

template <class Visit>
void StreamClocks::each_latest(int index, Visit visit) {
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (index != kNone && i != static_cast<size_t>(index)) continue;
    std::vector<TrackId>& busy = devices_[i].busy;
    const auto has_gone_idle = [&](TrackId id) { return !(tracks_[id]->is_busy = !is_finished(tracks_[id]->now.own)); };
    busy.erase(std::remove_if(busy.begin(), busy.end(), has_gone_idle), busy.end());
    for (TrackId id : busy) visit(tracks_[id]->now);
    visit(devices_[i].floor);
  }
}

void StreamClocks::host_learns_everything(int index, Row row) {
  each_latest(index, [&](const Point& point) { host_learns(point, row); });
}

Point StreamClocks::everything(int index) {
  std::vector<Point> points;
  each_latest(index, [&](const Point& point) { points.push_back(point); });
  Point all;
  follow(all, points.data(), points.size());
  return all;
}

void StreamClocks::barrier(int index, const Point& point, Row row) {
  if (index != kNone) device(index);
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (index != kNone && i != static_cast<size_t>(index)) continue;
    follow(devices_[i].floor, &point, 1);
    devices_[i].floor_tick = in_.tick_of(row);
  }
}

void StreamClocks::host_learns(const Point& point, Row row) {
  point.each([&](Stamp stamp) {
    Track& track = *tracks_[stamp.track];
    if (is_finished(stamp) || track.capture != kNone) return;
    host_[stamp.track] = stamp.tick;
    for (; track.finished < track.unfinished.size() && in_.tick_of(track.unfinished[track.finished]) <= stamp.tick;
         ++track.finished) {
      in_.done[track.unfinished[track.finished]] = row;
    }
    if (track.finished == track.unfinished.size()) track.unfinished.clear(), track.finished = 0;
  });
}

// The clocks do not need these lists. They only say which launches were in flight at a fault.
void StreamClocks::trim() {
  constexpr size_t kMostInAll = 1 << 14, kLeastEach = 64;
  const auto is_waiting = [](const auto& track) { return !track->unfinished.empty(); };
  const size_t waiting = std::count_if(tracks_.begin(), tracks_.end(), is_waiting);
  const size_t most = std::max(kMostInAll / std::max<size_t>(waiting, 1), kLeastEach);
  for (const auto& track : tracks_) {
    std::vector<Row>& rows = track->unfinished;
    for (; rows.size() - track->finished > most; ++track->finished)
      in_.done[rows[track->finished]] = in_.events.count - 1;
    if (track->finished || rows.empty())
      rows = std::vector<Row>(rows.begin() + std::exchange(track->finished, 0), rows.end());
  }
}

void StreamClocks::visit(References& references) {
  for (const auto& track : tracks_) {
    for (Row& row : track->unfinished) references.row(row);
  }
}

void StreamClocks::begin_capture(int32_t stream, int16_t index, CaptureId capture) {
  tracks_[capturing_[stream] = add_track(index)]->capture = capture;
}

void StreamClocks::end_capture(CaptureId capture) {
  for (auto it = capturing_.begin(); it != capturing_.end();) {
    it = tracks_[it->second]->capture == capture ? capturing_.erase(it) : std::next(it);
  }
}

}  // namespace allotrace
