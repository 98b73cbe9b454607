#include "hazards.hpp"

namespace allotrace {
namespace {

// These keep the work for one access bounded. Only a stream that runs this far ahead of every sync loses anything.
constexpr size_t kMaxUsesPerTrack = 1024;
constexpr size_t kMaxTracksPerBlock = 2048;
constexpr size_t kMaxPairsPerAccess = 8;
constexpr size_t kRecentUses = 8;

constexpr size_t kMaxSpareLists = 1024;

bool same_bytes(const Access& a, const Access& b) {
  return a.start == b.start && a.end == b.end && a.reach == b.reach && a.basis == b.basis && a.stride == kNone &&
         b.stride == kNone;
}

template <class Items, class Test>
void erase_if(Items& items, Test test, size_t first = 0) {
  // std::remove_if is unrolled for long lists, and most of these have one item.
  auto kept = items.begin() + first;
  for (auto item = kept; item != items.end(); ++item) {
    if (test(*item)) continue;
    if (kept != item) *kept = std::move(*item);
    ++kept;
  }
  items.erase(kept, items.end());
}

}  // namespace

Hazards::Hazards(const OrderInputs& in, const StreamClocks& clocks)
    : in_(in),
      e_(in.events),
      blocks_(in.blocks),
      handovers_(in.handovers),
      accesses_(in.accesses),
      strides_(in.strides),
      clocks_(clocks),
      states_(1) {}

void Hazards::begin_window(const View<Pair>& carried) {
  pairs.assign(carried.begin(), carried.end());
  slots_.assign(blocks_.count, 0);
  for (const auto& [block, slot] : carried_slots_) slots_[block] = slot;
  pending_tenants_.assign(blocks_.count, 0);
  next_handover_ = 0;
  for (const Handover& handover : handovers_) ++pending_tenants_[handover.previous];
  // Bytes that a pool's block still holds may get a tenant in a later window.
  for (const Extent& extent : in_.extents) pending_tenants_[extent.block] += extent.depth > 0;
}

void Hazards::end_window() {
  carried_slots_.clear();
  for (BlockId block = 0; block < blocks_.count; ++block) {
    if (!slots_[block]) continue;
    State& state = state_of(block);
    erase_if(state.tracks, [&](auto& uses) { return clocks_.is_finished({uses.track, uses.uses.back().tick}); });
    erase_if(state.inherited, [&](auto& before) { return clocks_.is_finished({before.track, before.use.tick}); });
    if (state.tracks.empty() && state.inherited.empty()) forget(block);
    if (slots_[block]) carried_slots_.emplace_back(block, slots_[block]);
  }
  for (auto it = unexposed_.begin(); it != unexposed_.end();) {
    erase_if(it->second, [&](const auto& entry) { return clocks_.is_finished(entry.second); });
    it = it->second.empty() ? unexposed_.erase(it) : std::next(it);
  }
}

void Hazards::visit(References& references) {
  const auto visit_use = [&](Use& use) { references.access(use.access), references.row(use.row); };
  for (auto& [block, slot] : carried_slots_) {
    references.block(block);
    for (TrackUses& track : states_[slot]->tracks) std::for_each(track.uses.begin(), track.uses.end(), visit_use);
    for (Inherited& before : states_[slot]->inherited) visit_use(before.use);
  }
  for (auto& [capture, blocks] : captured_) {
    for (BlockId& block : blocks) references.block(block);
  }
  for (auto& [owner, entries] : unexposed_) {
    for (auto& entry : entries) references.pair(entry.first);
  }
}

int32_t Hazards::new_slot() {
  if (spare_slots_.empty()) {
    states_.push_back(std::make_unique<State>());
    return states_.size() - 1;
  }
  const int32_t slot = spare_slots_.back();
  spare_slots_.pop_back();
  return slot;
}

// Its storage is kept for the next block.
void Hazards::forget(BlockId block) {
  if (!slots_[block]) return;
  State& state = state_of(block);
  for (TrackUses& track : state.tracks) {
    if (spare_uses_.size() < kMaxSpareLists) spare_uses_.push_back(std::move(track.uses));
  }
  state.tracks.clear();
  state.inherited.clear();
  state.last_write = 0;
  state.follows_inherited = kNone;
  spare_slots_.push_back(std::exchange(slots_[block], 0));
}

Pair& Hazards::add(Hazard hazard, BlockId block, Use first, int32_t second, Row second_row) {
  for (auto it = unknown_waits_.begin(); it != unknown_waits_.end();) {
    auto& [track, ticks] = *it;
    for (; !ticks.empty() && clocks_.is_finished({track, ticks.front()}); ticks.pop_front())
      unknown_until_ = in_.tick_of(second_row);
    it = ticks.empty() ? unknown_waits_.erase(it) : std::next(it);
  }
  const bool order_unknown = !unknown_waits_.empty() || first.tick < unknown_until_;
  return pairs.emplace_back(Pair{hazard, block, first.access, second, first.row, second_row, order_unknown});
}

void Hazards::allocate(BlockId block, Row row, const Point& at, bool ordered) {
  if (ordered) state_of(block).inherited.push_back({at.own.track, {at.own.tick, kNone, row}, true});
  if (const BlockId slab = blocks_[block].parent; slab != kNone && slots_[slab]) {
    for (const Inherited& before : state_of(slab).inherited) {
      if (before.use.access != kNone || clocks_.is_finished({before.track, before.use.tick})) continue;
      state_of(block).inherited.push_back(before);
    }
  }
  for (; next_handover_ < handovers_.count && handovers_[next_handover_].tenant <= block; ++next_handover_) {
    const BlockId previous = handovers_[next_handover_].previous;
    if (slots_[previous]) inherit(block, previous, row, at);
    if (--pending_tenants_[previous] == 0) forget(previous);
  }
  if (!unexposed_.empty()) expose(row, at);
}

void Hazards::inherit(BlockId tenant, BlockId previous, Row row, const Point& at) {
  if (!blocks_[previous].freed_by_call) return;
  const uint64_t start = e_.address[row], end = end_of(start, e_.size[row]);
  for (const TrackUses& track : state_of(previous).tracks) {
    const Use use = track.uses.back();
    const Stamp stamp{track.track, use.tick};
    if (clocks_.is_finished(stamp) || clocks_.track(track.track).capture != kNone) continue;
    const Access& access = accesses_[use.access];
    if (access.reach <= Reach::WholeRange && (access.end <= start || end <= access.start)) continue;
    if (e_.stream[row] == kNone) {
      // The host may write it at once, unseen. A device block with no stream is one whose stream we were not told.
      if (e_.memory[row] != Memory::Device) add(Hazard::Reuse, tenant, use, kNone, row);
    } else {
      state_of(tenant).inherited.emplace_back() = {track.track, use, at.follows(stamp)};
    }
  }
}

void Hazards::expose(Row row, const Point& at) {
  const auto found = unexposed_.find({e_.pool[row], e_.stream[row]});
  if (found == unexposed_.end()) return;
  for (const auto& [index, stamp] : found->second) pairs[index].exposed = !clocks_.precedes(stamp, at);
  unexposed_.erase(found);
}

void Hazards::access(int32_t index, Row row, const Point& at) {
  State& state = state_of(accesses_[index].block);
  if (state.follows_inherited != at.own.track && clocks_.track(at.own.track).capture == kNone) {
    check_inherited(state, index, row, at);
    state.follows_inherited = at.own.track;
  }
  check_races(state, index, row, at);
  remember(state, index, row, at);
}

void Hazards::check_inherited(State& state, int32_t index, Row row, const Point& at) {
  erase_if(state.inherited, [&](const Inherited& before) {
    const Stamp stamp{before.track, before.use.tick};
    if (clocks_.precedes(stamp, at)) return clocks_.is_finished(stamp);
    const Hazard hazard = before.use.access == kNone ? Hazard::Alloc : Hazard::Reuse;
    add(hazard, accesses_[index].block, before.use, index, row).before_allocation = before.before_allocation;
    return true;  // once is enough
  });
}

void Hazards::check_races(State& state, int32_t index, Row row, const Point& at) {
  const Access& access = accesses_[index];
  if (!access.writes && !state.last_write) return;
  const CaptureId capture = at.own.track == kNone ? kNone : clocks_.track(at.own.track).capture;
  size_t found = 0;
  bool write_pending = false;
  erase_if(state.tracks, [&](const TrackUses& other) {
    if (clocks_.is_finished({other.track, other.uses.back().tick})) return true;
    write_pending |= other.uses.front().tick <= state.last_write;
    if (other.track == at.own.track || clocks_.track(other.track).capture != capture) return false;
    for (auto use = other.uses.rbegin(); use != other.uses.rend() && found < kMaxPairsPerAccess; ++use) {
      if (clocks_.precedes({other.track, use->tick}, at)) break;
      const Access& earlier = accesses_[use->access];
      if (!(earlier.writes || access.writes) || !overlap(earlier, access, strides_)) continue;
      Pair& pair = add(Hazard::Data, access.block, *use, index, row);
      pair.order_unknown |= capture != kNone && use->tick < unknown_captured_until_[capture];
      ++found;
    }
    return false;
  });
  if (!write_pending) state.last_write = 0;
}

void Hazards::remember(State& state, int32_t index, Row row, const Point& at) {
  const Access& access = accesses_[index];
  if (access.writes) state.last_write = at.own.tick;
  auto track = state.tracks.rbegin();
  while (track != state.tracks.rend() && track->track != at.own.track) ++track;
  if (track == state.tracks.rend()) {
    // Dropping finished tracks as the list doubles keeps it short for a block that many streams only read.
    if (state.tracks.size() == state.tracks.capacity()) {
      erase_if(state.tracks, [&](auto& l) { return clocks_.is_finished({l.track, l.uses.back().tick}); });
    }
    if (state.tracks.size() == 2 * kMaxTracksPerBlock) {
      state.tracks.erase(state.tracks.begin(), state.tracks.begin() + kMaxTracksPerBlock);
    }
    state.tracks.emplace_back().track = at.own.track;
    track = state.tracks.rbegin();
    if (!spare_uses_.empty()) {
      track->uses = std::move(spare_uses_.back());
      track->uses.clear();
      spare_uses_.pop_back();
    }
    if (const CaptureId capture = clocks_.track(at.own.track).capture; capture != kNone) {
      captured_[capture].push_back(access.block);
    }
  }
  std::vector<Use>& uses = track->uses;
  if (!uses.empty() && clocks_.is_finished({track->track, uses.back().tick})) uses.clear();
  // Whatever races with an earlier access of the same bytes races with this one too.
  const auto is_outdone = [&](Use use) {
    const Access& earlier = accesses_[use.access];
    return same_bytes(earlier, access) && earlier.writes <= access.writes && earlier.trust <= access.trust;
  };
  erase_if(uses, is_outdone, uses.size() - std::min(uses.size(), kRecentUses));
  if (uses.size() == 2 * kMaxUsesPerTrack) uses.erase(uses.begin(), uses.begin() + kMaxUsesPerTrack);
  uses.emplace_back() = {at.own.tick, index, row};
}

void Hazards::release(BlockId block, Row row, const Point* at) {
  if (!slots_[block]) return;
  State& state = state_of(block);
  erase_if(state.tracks, [&](const TrackUses& track) {
    return clocks_.is_finished({track.track, track.uses.back().tick}) || clocks_.track(track.track).capture != kNone;
  });
  for (TrackUses& track : state.tracks) {
    track.uses.erase(track.uses.begin(), track.uses.end() - 1);
    const Stamp stamp{track.track, track.uses.back().tick};
    if (!at || at->follows(stamp)) continue;
    add(Hazard::Free, block, track.uses.back(), kNone, row);
    const Row alloc = blocks_[block].alloc;
    unexposed_[{e_.pool[alloc], e_.stream[alloc]}].emplace_back(pairs.size() - 1, stamp);
  }
  if (!pending_tenants_[block] || state.tracks.empty()) forget(block);
}

void Hazards::end_capture(CaptureId capture) {
  for (BlockId block : captured_[capture]) {
    if (!slots_[block]) continue;
    erase_if(state_of(block).tracks, [&](auto& uses) { return clocks_.track(uses.track).capture == capture; });
  }
  captured_.erase(capture);
}

}  // namespace allotrace
