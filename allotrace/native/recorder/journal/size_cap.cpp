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

constexpr size_t kFewestChunks = 2;

int punch(int file, off_t chunk) {
  const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  while (fallocate(file, mode, chunk * Chunk::kBytes, Chunk::kBytes)) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

int store(int file, uint32_t index, const Slot& slot) {
  const ssize_t written = pwrite(file, &slot, kSlotBytes, off_t{index} * kSlotBytes);
  return written == kSlotBytes ? 0 : written < 0 ? errno : ENOSPC;
}

// A reader of a live journal holds this lock, and nothing is dropped from under it. Returns whether to go on.
bool set_lock(int file, short type) {
  struct flock first_byte = {};
  first_byte.l_type = type;
  first_byte.l_len = 1;
  return fcntl(file, F_OFD_SETLK, &first_byte) == 0 || (errno != EAGAIN && errno != EACCES);
}

}  // namespace

std::unique_ptr<SizeCap> SizeCap::from_environment(int file, HeaderSlot& header) {
  const char* text = std::getenv("ALLOTRACE_MAX_BYTES");  // hooks/environment.py makes it of ALLOTRACE_MAX_SIZE
  const uint64_t bytes = text ? std::strtoull(text, nullptr, 10) : 0;
  if (!bytes) return nullptr;
  if (const int error = punch(file, 1)) {
    say(std::string("the size cap needs a file system that can punch holes (") + std::strerror(error) +
        "). Recording with no cap.");
    return nullptr;
  }
  return std::make_unique<SizeCap>(bytes, header);
}

SizeCap::SizeCap(uint64_t bytes, HeaderSlot& header)
    : max_chunks_(std::max<size_t>(kFewestChunks, bytes / Chunk::kBytes)), header_(header), oldest_(Chunk::kSlots) {
  header_.cut = {1, kFirstChunk};
  header_.cap = bytes;
}

int SizeCap::make_room(int file, const std::shared_ptr<Chunk>& newest) {
  chunks_.push_back(newest);
  if (chunks_.size() <= max_chunks_ || !set_lock(file, F_WRLCK)) return 0;
  int error = 0;
  // After a reader has held us up we catch up by degrees, so that no call of the program's waits long.
  for (int i = 0; i < 4 && !error && chunks_.size() > max_chunks_; ++i) error = drop_oldest(file);
  set_lock(file, F_UNLCK);
  return error;
}

// A kill may come at any step. Before the cut moves, the copies are ignored or are recognised by their times.
int SizeCap::drop_oldest(int file) {
  if (const auto in_use = chunks_.front().lock()) in_use->detach();
  chunks_.pop_front();
  alignas(8) Cut cut = header_.cut;
  const ssize_t length = pread(file, oldest_.data(), Chunk::kBytes, off_t{cut.chunk} * Chunk::kBytes);
  if (length != Chunk::kBytes) return length < 0 ? errno : EIO;

  int64_t events = 0;
  for (uint32_t i = 0; i < Chunk::kSlots; ++i) {
    const SlotType type = oldest_[i].type;
    if (type == SlotType::Event) {
      EventSlot event;
      std::memcpy(static_cast<void*>(&event), &oldest_[i], sizeof event);
      follow(event, i);
      ++events;
    } else if (type == SlotType::Text || type == SlotType::Frame || type == SlotType::NoisySlot) {
      if (const int error = store(file, cut.kept++, oldest_[i])) return error;
    }
  }
  for (const Key& key : std::exchange(new_keys_, {})) {
    const auto entry = open_.find(key);
    if (entry == open_.end() || entry->second.slot) continue;
    if (spare_.empty()) spare_.push_back(cut.kept++);
    entry->second.slot = spare_.back();
    spare_.pop_back();
    if (const int error = store(file, entry->second.slot, oldest_[entry->second.source])) return error;
  }

  const uint32_t dropped = cut.chunk++;
  header_.before_cut += events;
  __atomic_store(&header_.cut, &cut, __ATOMIC_RELEASE);
  for (const uint32_t slot : std::exchange(ended_, {})) {
    if (const int error = store(file, slot, Slot{})) return error;
    spare_.push_back(slot);
  }
  return punch(file, dropped);
}

void SizeCap::follow(const EventSlot& event, uint32_t index) {
  const auto begin = [&](uint64_t what, int16_t pool = 0) {
    if (event.result) return;
    const Key key{event.op, what, pool};
    end(key);
    open_[key] = {0, index, event.device, event.size};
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
  return open_.erase(entry);
}

void SizeCap::end(const Key& key) {
  if (const auto entry = open_.find(key); entry != open_.end()) end(entry);
}

}  // namespace allotrace
