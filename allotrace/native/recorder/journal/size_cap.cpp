#include "size_cap.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "journal.hpp"

namespace allotrace {
namespace {

constexpr size_t kMinChunks = 2;
constexpr size_t kMaxRecords = 8;          // kept for one event
constexpr size_t kHeaderBytes = 64 << 10;  // the largest page. It is written through a mapping, so it is never a hole
constexpr size_t kLargestGeneration = 1 << 17;

int read_chunk(int file, uint32_t chunk, std::vector<Slot>& slots) {
  const ssize_t length = pread(file, slots.data(), Chunk::kBytes, off_t{chunk} * Chunk::kBytes);
  return length == Chunk::kBytes ? 0 : length < 0 ? errno : EIO;
}

int store(int file, uint32_t index, const Slot& slot) {
  const ssize_t written = pwrite(file, &slot, kSlotBytes, off_t{index} * kSlotBytes);
  return written == kSlotBytes ? 0 : written < 0 ? errno : ENOSPC;
}

// A reader of a live journal holds this lock, and nothing is dropped from under it. Returns whether to go on.
bool set_lock(int file, short type) {
  const int error = lock_byte(file, type, off_t(LockByte::SizeCap));
  return error != EAGAIN && error != EACCES;
}

}  // namespace

uint64_t SizeCap::in_environment() {
  const char* text = std::getenv("ALLOTRACE_MAX_BYTES");  // hooks/environment.py makes it of ALLOTRACE_MAX_SIZE
  const uint64_t bytes = text ? std::strtoull(text, nullptr, 10) : 0;
  return bytes ? std::max<uint64_t>(bytes, 2 << 20) : 0;
}

// Two generations may be kept at once, and a third's worth is left for the rest. All must fit beside the fewest chunks,
// and in half of the cap.
int32_t SizeCap::generation_slots(uint64_t cap) {
  const uint64_t room = std::min(cap / 2, cap - kMinChunks * Chunk::kBytes);
  return cap ? std::min(room / 3 / kSlotBytes, kLargestGeneration) : kLargestGeneration;
}

std::unique_ptr<SizeCap> SizeCap::create(uint64_t bytes, int file, HeaderSlot& header) {
  if (!bytes) return nullptr;
  if (const int error = punch_hole(file, kHeaderBytes, Chunk::kBytes)) {
    say(std::string("the size cap needs a file system that can punch holes (") + std::strerror(error) +
        "). Recording with no cap.");
    return nullptr;
  }
  return std::make_unique<SizeCap>(bytes, header);
}

SizeCap::SizeCap(uint64_t bytes, HeaderSlot& header)
    : generation_slots_(generation_slots(bytes)), header_(header), oldest_(Chunk::kSlots) {
  header_.cut = {1, kFirstChunk};
  header_.cap = bytes;
}

// The kept slots count against the cap, but leave the latest events half of it.
bool SizeCap::is_over() const {
  const uint64_t cap = header_.cap, kept = std::min(header_.cut.kept * kSlotBytes + kHeaderBytes, cap / 2);
  return chunks_.size() > kMinChunks && chunks_.size() * Chunk::kBytes + kept > cap;
}

int SizeCap::make_room(int file, const std::shared_ptr<Chunk>& newest) {
  chunks_.push_back(newest);
  if (!is_over() || !set_lock(file, F_WRLCK)) return 0;
  int error = 0;
  // After a reader has held us up we catch up by degrees, so that no call of the program's waits long.
  for (int i = 0; i < 4 && !error && is_over(); ++i) error = drop_oldest(file);
  set_lock(file, F_UNLCK);
  return error;
}

// A kill may come at any step. Before the cut moves, the copies are ignored or are recognised by their times and ids.
int SizeCap::drop_oldest(int file) {
  if (const auto in_use = chunks_.front().lock()) in_use->detach();
  chunks_.pop_front();
  alignas(8) Cut cut = header_.cut;
  if (const int error = read_chunk(file, cut.chunk, oldest_)) return error;

  int64_t events = 0;
  for (uint32_t i = 0; i < Chunk::kSlots; ++i) {
    if (oldest_[i].type == SlotType::Event) {
      track(oldest_[i].as<EventSlot>(), i);
      ++events;
    } else {
      definitions_.declare(oldest_[i]);
    }
  }
  for (const Slot& slot : oldest_) {
    if (Begun* subject = subject_of(slot)) Definitions::add_references(slot, subject->references);
  }
  if (const int error = remove_old_definitions(file, cut.chunk + 1)) return error;
  for (const Slot& slot : oldest_) {
    int error = 0;
    if (slot.type == SlotType::Text && slot.as<TextSlot>().is_note) {
      error = store(file, cut.kept++, slot);  // at the end, since their order matters
    } else if (std::vector<uint32_t>* kept = definitions_.kept_slots(slot)) {
      error = store(file, kept->emplace_back(take_slot(cut)), slot);
    } else if (Begun* subject = subject_of(slot)) {
      error = store(file, subject->records.emplace_back(take_slot(cut)), slot);
    }
    if (error) return error;
  }
  for (const Key& key : std::exchange(new_keys_, {})) {
    const auto entry = open_.find(key);
    if (entry == open_.end() || entry->second.slot) continue;
    entry->second.slot = take_slot(cut);
    if (const int error = store(file, entry->second.slot, oldest_[entry->second.source])) return error;
  }

  const uint32_t dropped = cut.chunk++;
  header_.before_cut += events;
  __atomic_store(&header_.cut, &cut, __ATOMIC_RELEASE);
  for (const uint32_t slot : std::exchange(ended_, {})) {
    if (const int error = store(file, slot, Slot{})) return error;
    spare_.insert(slot);
  }
  return punch_hole(file, off_t{dropped} * Chunk::kBytes, Chunk::kBytes);
}

// The lowest, so that the pieces of a text stay in order.
uint32_t SizeCap::take_slot(Cut& cut) { return spare_.empty() ? cut.kept++ : spare_.extract(spare_.begin()).value(); }

int SizeCap::remove_old_definitions(int file, uint32_t next_chunk) {
  const int32_t first_current = definitions_.highest_id() / generation_slots_ * generation_slots_;
  if (std::exchange(first_current_id_, first_current) == first_current) return 0;
  // A thread may have taken an id just before its generation ended, and written it just after.
  std::vector<Slot> next(Chunk::kSlots);
  if (const int error = read_chunk(file, next_chunk, next)) return error;
  std::vector<int32_t> used;
  for (const Slot& slot : next) Definitions::add_references(slot, used);
  for (const auto& [key, begun] : open_) used.insert(used.end(), begun.references.begin(), begun.references.end());
  definitions_.remove_unused(first_current, std::move(used), ended_);
  return 0;
}

void SizeCap::track(const EventSlot& event, uint32_t index) {
  const auto begin = [&](uint64_t what, int16_t pool = 0) {
    if (event.result) return;
    const Key key{event.op, what, pool};
    end(key);
    open_[key] = {0, index, event.device, event.size, event.time, {event.name, event.label, event.stack}, {}};
    by_time_[event.time] = &open_[key];
    new_keys_.push_back(key);
  };
  if (event.op == Op::CaptureEnd) return end({Op::CaptureBegin, event.stream, 0});  // a failure ends it too
  if (event.result > 0) return;
  switch (event.op) {
    case Op::Alloc:
      if (event.address && event.size) begin(event.address, event.pool);
      return;
    case Op::Free:
      return end_block(event);
    case Op::StreamCreate:
    case Op::CaptureBegin:
      return begin(event.stream);
    case Op::StreamDestroy:
      return end({Op::StreamCreate, event.stream, 0});
    case Op::EventCreate:
      return begin(event.cuda_event);
    case Op::EventDestroy:
      return end({Op::EventCreate, event.cuda_event, 0});
    case Op::MarkBegin:
      return begin(event.value);
    case Op::MarkEnd:
      return end({Op::MarkBegin, event.value, 0});
    case Op::DeviceReset:
      for (auto entry = open_.begin(); entry != open_.end();) {
        const bool is_lost = entry->second.device == event.device && std::get<Op>(entry->first) != Op::MarkBegin;
        entry = is_lost ? end(entry) : std::next(entry);
      }
      return;
    default:
      return;
  }
}

// The kept event that a side record is about. Null for any other slot, and once that event has its share of records.
SizeCap::Begun* SizeCap::subject_of(const Slot& slot) {
  if (slot.type != SlotType::SideRecord) return nullptr;
  const auto side = slot.as<SideRecordSlot>();
  const auto found = side.is_exact ? by_time_.find(side.time) : by_time_.end();
  return found == by_time_.end() || found->second->records.size() >= kMaxRecords ? nullptr : found->second;
}

// CUDA's own block takes with it the pools' blocks inside, and one call may unmap many.
void SizeCap::end_block(const EventSlot& event) {
  const auto named = open_.find({Op::Alloc, event.address, event.pool});
  const bool is_unmap = event.flags & flag::Virtual;
  if (named == open_.end() && !is_unmap) return;
  if (event.pool) return end({Op::Alloc, event.address, event.pool});
  const Key after{Op::Alloc, event.address + (is_unmap ? event.size : named->second.size), 0};
  auto entry = open_.lower_bound({Op::Alloc, event.address, 0});
  while (entry != open_.end() && entry->first < after) entry = end(entry);
}

SizeCap::Open::iterator SizeCap::end(Open::iterator entry) {
  if (entry->second.slot) ended_.push_back(entry->second.slot);
  ended_.insert(ended_.end(), entry->second.records.begin(), entry->second.records.end());
  by_time_.erase(entry->second.time);
  return open_.erase(entry);
}

void SizeCap::end(const Key& key) {
  if (const auto entry = open_.find(key); entry != open_.end()) end(entry);
}

}  // namespace allotrace
