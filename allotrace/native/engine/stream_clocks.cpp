#include "stream_clocks.hpp"

namespace allotrace {

LaneId Timeline::add_lane(int16_t index) {
  Lane& lane = *lanes_.emplace_back(std::make_unique<Lane>());
  lane.now.own.lane = lanes_.size() - 1;
  lane.device = std::max<int16_t>(index, 0);
  device(lane.device);
  host_.push_back(0);
  return lane.now.own.lane;
}

Timeline::Device& Timeline::device(int index) {
  if (devices_.size() <= static_cast<size_t>(index)) devices_.resize(index + 1);
  return devices_[index];
}

// Clocks hold a stamp for each unfinished lane, so they would grow without end in a program that makes stream after
// stream and never syncs. Past a limit, a new stream continues the oldest destroyed one. That adds order, which can
// hide a race with so old a stream and cannot invent one.
LaneId Timeline::spare_lane(int16_t index, bool is_blocking) {
  constexpr size_t kMaxRetired = 256;
  std::deque<LaneId>& retired = device(std::max<int16_t>(index, 0)).retired[is_blocking];
  const auto is_over = [&](LaneId id) { return is_finished(lanes_[id]->now.own); };
  if (retired.size() > kMaxRetired) {
    const auto latest = retired.end() - std::min(retired.size(), 2 * kMaxRetired);
    retired.erase(std::remove_if(latest, retired.end(), is_over), retired.end());
  }
  while (!retired.empty() && is_over(retired.front())) retired.pop_front();
  if (retired.size() <= kMaxRetired) return add_lane(index);
  const LaneId oldest = retired.front();
  retired.pop_front();
  return oldest;
}

void Timeline::destroy_stream(int32_t stream) {
  const auto found = streams_.find(stream);
  if (found == streams_.end()) return;
  const Lane& lane = *lanes_[found->second];
  if (lane.is_legacy || is_finished(lane.now.own)) return;
  devices_[lane.device].retired[lane.is_blocking].push_back(found->second);
}

void Timeline::create_stream(int32_t stream, int16_t index, uint32_t flags) {
  const bool is_legacy = flags & flag::Legacy, is_blocking = !(flags & flag::NonBlocking);
  const LaneId id = streams_[stream] = is_legacy ? add_lane(index) : spare_lane(index, is_blocking);
  recent(stream) = {stream, id};
  Lane& lane = *lanes_[id];
  lane.is_legacy = is_legacy;
  lane.is_blocking = is_blocking;
  if (lane.is_legacy) device(lane.device).legacy = id;
}

LaneId Timeline::lane_of(int32_t stream, int16_t index) {
  if (!capturing_.empty()) {
    if (const auto found = capturing_.find(stream); found != capturing_.end()) return found->second;
  }
  auto& [known, lane] = recent(stream);
  if (known != stream || lane == kNone) {
    const auto found = streams_.find(stream);
    known = stream, lane = found != streams_.end() ? found->second : streams_[stream] = add_lane(index);
  }
  return lane;
}

void Timeline::follow(Point& point, const Point* others, size_t count) const {
  join(point, others, count, [this](Stamp stamp) { return is_finished(stamp); });
}

void Timeline::follow_implicit(const Lane& lane, Point& point) const {
  if (lane.capture != kNone) return;
  const Device& device = devices_[lane.device];
  if (lane.floor < device.floor_tick) follow(point, &device.floor, 1);
  if (lane.is_legacy && !device.awaiting_legacy.empty()) {
    std::vector<Point> others;
    for (LaneId other : device.awaiting_legacy) others.push_back(lanes_[other]->now);
    follow(point, others.data(), others.size());
  } else if (!lane.is_legacy && lane.is_blocking && device.legacy != kNone) {
    follow(point, &lanes_[device.legacy]->now, 1);
  }
}

const Point& Timeline::act(LaneId id, Row row, bool is_work) {
  Lane& lane = *lanes_[id];
  follow_implicit(lane, lane.now);
  lane.now.own.tick = row + 1;
  if (lane.capture != kNone) return lane.now;
  Device& device = devices_[lane.device];
  lane.floor = device.floor_tick;
  if (lane.is_legacy) {
    for (LaneId other : device.awaiting_legacy) lanes_[other]->awaits_legacy = false;
    device.awaiting_legacy.clear();
  } else if (lane.is_blocking && !std::exchange(lane.awaits_legacy, true)) {
    device.awaiting_legacy.push_back(id);
  }
  if (!std::exchange(lane.is_busy, true)) device.busy.push_back(id);
  if (is_work) lane.unfinished.push_back(row);
  return lane.now;
}

void Timeline::wait(LaneId id, const Point& point) { follow(lanes_[id]->now, &point, 1); }

Point Timeline::next_on(LaneId id) const {
  Point point = lanes_[id]->now;
  follow_implicit(*lanes_[id], point);
  return point;
}

Point Timeline::everything(int index) {
  std::vector<Point> points;
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (index != kNone && i != static_cast<size_t>(index)) continue;
    std::vector<LaneId>& busy = devices_[i].busy;
    const auto has_gone_idle = [&](LaneId id) { return !(lanes_[id]->is_busy = !is_finished(lanes_[id]->now.own)); };
    busy.erase(std::remove_if(busy.begin(), busy.end(), has_gone_idle), busy.end());
    for (LaneId id : busy) points.push_back(lanes_[id]->now);
    points.push_back(devices_[i].floor);
  }
  Point all;
  follow(all, points.data(), points.size());
  return all;
}

void Timeline::barrier(int index, const Point& point, Row row) {
  if (index != kNone) device(index);
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (index != kNone && i != static_cast<size_t>(index)) continue;
    follow(devices_[i].floor, &point, 1);
    devices_[i].floor_tick = row + 1;
  }
}

void Timeline::host_learns(const Point& point, Row row) {
  point.each([&](Stamp stamp) {
    Lane& lane = *lanes_[stamp.lane];
    if (is_finished(stamp) || lane.capture != kNone) return;
    host_[stamp.lane] = stamp.tick;
    for (; lane.finished < lane.unfinished.size() && lane.unfinished[lane.finished] < stamp.tick; ++lane.finished) {
      done_[lane.unfinished[lane.finished]] = row;
    }
    if (lane.finished == lane.unfinished.size()) lane.unfinished.clear(), lane.finished = 0;
  });
}

void Timeline::begin_capture(int32_t stream, int16_t index, CaptureId capture) {
  lanes_[capturing_[stream] = add_lane(index)]->capture = capture;
}

void Timeline::end_capture(CaptureId capture) {
  for (auto it = capturing_.begin(); it != capturing_.end();) {
    it = lanes_[it->second]->capture == capture ? capturing_.erase(it) : std::next(it);
  }
}

}  // namespace allotrace
