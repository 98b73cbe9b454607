#include "journal.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <utility>

namespace allotrace {
namespace {

constexpr size_t kChunksWithoutThread = 8;

int lock_new(int file) {
  if (file < 0) return file;
  // Stay clear of 0 to 2: a program started with stdout closed would print into the journal.
  if (int high = fcntl(file, F_DUPFD_CLOEXEC, 100); high >= 0) {
    close(file);
    file = high;
  }
  // The lock tells a reader that the writer is alive. Not every file system has locks.
  flock(file, LOCK_EX);
  lock_byte(file, F_WRLCK, off_t(LockByte::Writer));
  return file;
}

}  // namespace

Chunk::Chunk(Slot* slots, off_t offset) : slots(slots), offset(offset), owner_(getpid()) {}

Chunk::~Chunk() {
  // A forked child does not inherit the mapping, and may have put something else there.
  if (getpid() == owner_) munmap(slots, kBytes);
}

void Chunk::detach() {
  is_detached_ = true;
  mmap(slots, kBytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

Journal::Journal(std::string path, int64_t started, bool had_folder)
    : path_(std::move(path)), started_(started), had_folder_(had_folder) {
  if (struct stat folder; !stat(folder_of(path_).c_str(), &folder)) had_folder_ = true, folder_mode_ = folder.st_mode;
}

Journal::~Journal() {
  // A program that closes every descriptor may since have been given this number for a file of its own.
  if (file_ >= 0 && is_ours(file_)) close(file_);
}

int Journal::create_draft(const std::string& path) {
  return lock_new(::open(draft_of(path).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
}

void Journal::open() {
  if (is_open() || failed_) return;
  const std::string draft = draft_of(path_);
  folder_ = FileId::of(folder_of(path_));
  int file = create_draft(path_);
  if (file < 0 && errno == ENOENT && had_folder_) file = lock_new(create_nameless(path_));
  if (file < 0) {
    fail(errno);
    return tell_launcher();
  }
  file_ = file, id_ = FileId::of(file);
  if (grow(file)) {
    HeaderSlot header;
    header.started = started_;
    put(take_slots(1), header);
    first_ = current_;
    cap_ = SizeCap::create(cap_bytes_, file, *reinterpret_cast<HeaderSlot*>(first_->slots));
    if (cap_) length_ = SizeCap::kFirstChunk * Chunk::kBytes, grow(file);
    // Without a name, it is treated like one that the program has removed.
    if (!failed_ && rename(draft.c_str(), path_.c_str()) && errno != ENOENT) fail(errno);
  }
  if (failed_) {
    unlink(draft.c_str());
    return tell_launcher();
  }
  header_ = reinterpret_cast<HeaderSlot*>(first_->slots);
  tell_launcher();
  for (const Slot& slot : waiting_) {
    if (Slot* room = take_slots(1)) put(room, slot);
  }
  std::vector<Slot>().swap(waiting_);
}

bool Journal::grow(int file) {
  if (length_ == Chunk::kBytes && !compactor_command_.empty()) leave_gap(file);
  rlimit limit;
  int error = 0;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(length_) + Chunk::kBytes > limit.rlim_cur) {
    error = EFBIG;  // trying would raise SIGXFSZ
  } else {
    // The blocks are reserved now, because a store to a mapped hole on a full disk raises SIGBUS.
    while ((error = posix_fallocate(file, length_, Chunk::kBytes)) == EINTR) continue;
  }
  if (!error && ++chunk_count_ == kChunksWithoutThread) prefaulter_ = Prefaulter::create(file, *current_);
  // Under a cap, most of the first chunk is to be a hole. A large unit of the cache round the header would fill it
  // again.
  const bool is_sparse = cap_bytes_ && !length_;
  // A write brings the pages into the cache in large units, at half the cost of faulting them in. It need not succeed.
  static char zeros[Chunk::kBytes];
  // pwrite() would act on a pthread_cancel.
  if (!error && !prefaulter_ && !is_sparse) syscall(SYS_pwrite64, file, zeros, sizeof zeros, length_);
  void* mapping = error ? MAP_FAILED : mmap(nullptr, Chunk::kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, length_);
  if (mapping == MAP_FAILED) {
    fail(error ? error : errno);
    return false;
  }
  madvise(mapping, Chunk::kBytes, MADV_DONTFORK);
  std::shared_ptr<Chunk> full = std::exchange(current_, std::make_shared<Chunk>(static_cast<Slot*>(mapping), length_));
  if (prefaulter_) {
    prefaulter_->hand_over(current_, std::move(full));
  } else if (is_sparse) {
    madvise(mapping, Chunk::kBytes, MADV_RANDOM);
  } else {
    populate(mapping, Chunk::kBytes);
    full.reset();
  }
  mapped_.erase(std::remove_if(mapped_.begin(), mapped_.end(), std::mem_fn(&std::weak_ptr<Chunk>::expired)),
                mapped_.end());
  mapped_.push_back(current_);
  length_ += Chunk::kBytes;
  next_ = current_->slots, room_ = Chunk::kSlots;
  if (!compactor_command_.empty()) settle(file);
  if (const int cause = cap_ ? cap_->make_room(file, current_) : 0) fail(cause);
  return !failed_;
}

bool Journal::grow() {
  if (is_ours(file_)) return grow(file_);
  const int file = ::open(path_.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 || !is_ours(file)) fail(file < 0 ? errno : ESTALE);
  const bool grown = !failed_ && grow(file);
  if (file >= 0) close(file);
  return grown;
}

void Journal::fail(int error) {
  if (std::exchange(failed_, true)) return;
  room_ = 0;
  if (header_) header_->error = error;
  say("cannot write " + path_ + ": " + std::strerror(error) + ". The program goes on, " +
      (header_ ? "and its trace ends here." : "unrecorded."));
}

Slot* Journal::take_elsewhere(size_t count) {
  if (failed_ || count > Chunk::kSlots) return nullptr;
  if (is_open()) return grow() ? take_slots(count) : nullptr;
  waiting_.resize(waiting_.size() + count);
  return &waiting_[waiting_.size() - count];
}

Slot* Journal::take_slots(size_t count) {
  if (count > room_) return take_elsewhere(count);
  Slot* const taken = next_;
  next_ += count, room_ -= count;
  // The next lock would wait for stores that missed the cache. A prefetch past the mapping is ignored.
  const auto ahead = reinterpret_cast<uintptr_t>(next_) + 2 * kSlotBytes;
  for (size_t line = 0; line < 4; ++line) __builtin_prefetch(reinterpret_cast<void*>(ahead + 64 * line), 1);
  return taken;
}

bool Journal::is_last(const Place& place) const {
  return place.chunk && place.chunk == current_.get() && place.slot + place.count == next_;
}

void Journal::resize(Place& last, size_t count) {
  for (size_t i = count; i < last.count; ++i) last.slot[i].type = SlotType::Empty;
  move_end(count - std::exchange(last.count, count));
}

void Journal::erase(Place& place) {
  if (!place.chunk) return;
  std::for_each(place.slot, place.slot + place.count, [](Slot& slot) { slot.type = SlotType::Empty; });
  if (is_last(place)) move_end(-place.count);
  place.clear();
}

void Journal::count_lost() {
  if (header_) ++header_->lost;
}

void Journal::seal() {
  if (header_) header_->sealed = 1;
}

void Journal::unlock() {
  // Threads still hold chunks. If the file becomes the trace, a late store would damage it, or raise SIGBUS. If it is
  // deleted, a mapping would keep it on the disk.
  for (const std::weak_ptr<Chunk>& mapped : mapped_) {
    if (const auto chunk = mapped.lock()) chunk->detach();
  }
  // Closing is not enough, since a forked child shares the lock.
  if (!is_ours(file_)) return;
  lock_byte(file_, F_UNLCK, off_t(LockByte::Writer));
  flock(file_, LOCK_UN);
}

}  // namespace allotrace
