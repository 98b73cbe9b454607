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

namespace allotrace {

Chunk::Chunk(Slot* slots) : slots(slots), owner_(getpid()) {}

Chunk::~Chunk() {
  // A forked child does not inherit the mapping, and may have put something else there.
  if (getpid() == owner_) munmap(slots, kBytes);
}

void Chunk::detach() { mmap(slots, kBytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

Journal::Journal(std::string path, int64_t started) : path_(std::move(path)), started_(started) {}

Journal::~Journal() {
  // A program that closes every descriptor may since have been given this number for a file of its own.
  if (lock_ >= 0 && is_ours(lock_)) close(lock_);
}

bool Journal::is_ours(int file) const {
  struct stat status;
  return fstat(file, &status) == 0 && status.st_dev == device_ && status.st_ino == inode_;
}

void Journal::open() {
  if (is_open() || failed_) return;
  // It gets its name once it is locked and has a header, so that no reader takes it for a dead or corrupt one.
  const std::string draft = path_ + ".new";
  int file = ::open(draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return fail(errno);
  // Stay clear of 0 to 2: a program started with stdout closed would print into the journal.
  if (int high = fcntl(file, F_DUPFD_CLOEXEC, 100); high >= 0) {
    close(file);
    file = high;
  }
  struct stat status{};
  fstat(file, &status);
  lock_ = file, device_ = status.st_dev, inode_ = status.st_ino;
  // The lock tells a reader that the writer is alive. Not every file system has locks.
  flock(file, LOCK_EX);
  if (grow(file)) {
    HeaderSlot header;
    header.started = started_;
    put(&current_->slots[used_++], header);
    first_ = current_;
    cap_ = SizeCap::from_environment(file, *reinterpret_cast<HeaderSlot*>(first_->slots));
    if (cap_) length_ = SizeCap::kFirstChunk * Chunk::kBytes, grow(file);
    if (!failed_ && rename(draft.c_str(), path_.c_str())) fail(errno);
  }
  if (failed_) {
    unlink(draft.c_str());
    return;
  }
  header_ = reinterpret_cast<HeaderSlot*>(first_->slots);
  for (const Slot& slot : waiting_) {
    if (Place place = take(1); place.slot) put(place.slot, slot);
  }
  std::vector<Slot>().swap(waiting_);
}

bool Journal::grow(int file) {
  rlimit limit;
  int error = 0;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(length_) + Chunk::kBytes > limit.rlim_cur) {
    error = EFBIG;  // trying would raise SIGXFSZ
  } else {
    // The blocks are reserved now, because a store to a mapped hole on a full disk raises SIGBUS.
    while ((error = posix_fallocate(file, length_, Chunk::kBytes)) == EINTR) continue;
  }
  // A write brings the pages into the cache in large units, at half the cost of faulting them in. It need not succeed.
  static char zeros[Chunk::kBytes];
  if (!error) syscall(SYS_pwrite64, file, zeros, sizeof zeros, length_);  // pwrite() would act on a pthread_cancel
  void* mapping = error ? MAP_FAILED : mmap(nullptr, Chunk::kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, length_);
  if (mapping == MAP_FAILED) {
    fail(error ? error : errno);
    return false;
  }
  madvise(mapping, Chunk::kBytes, MADV_DONTFORK);
#ifdef MADV_POPULATE_WRITE
  madvise(mapping, Chunk::kBytes, MADV_POPULATE_WRITE);  // one call is far cheaper than a fault for each page
#endif
  current_ = std::make_shared<Chunk>(static_cast<Slot*>(mapping));
  length_ += Chunk::kBytes;
  used_ = 0;
  if (const int cause = cap_ ? cap_->make_room(file, current_) : 0) fail(cause);
  return !failed_;
}

bool Journal::grow() {
  if (is_ours(lock_)) return grow(lock_);
  const int file = ::open(path_.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 || !is_ours(file)) fail(file < 0 ? errno : ESTALE);
  const bool grown = !failed_ && grow(file);
  if (file >= 0) close(file);
  return grown;
}

void Journal::fail(int error) {
  failed_ = true;
  if (header_) header_->error = error;
  say("cannot write " + path_ + ": " + std::strerror(error) + ". The program goes on, " +
      (header_ ? "and its trace ends here." : "unrecorded."));
}

Place Journal::take(size_t count) {
  if (failed_ || count > Chunk::kSlots) return {};
  if (!is_open()) {
    waiting_.resize(waiting_.size() + count);
    return {nullptr, &waiting_[waiting_.size() - count], count};
  }
  if (used_ + count > Chunk::kSlots && !grow()) return {};
  used_ += count;
  // The next lock would wait for stores that missed the cache. A prefetch past the mapping is ignored.
  const auto ahead = reinterpret_cast<uintptr_t>(current_->slots + used_) + 2 * kSlotBytes;
  for (size_t line = 0; line < 3; ++line) __builtin_prefetch(reinterpret_cast<void*>(ahead + 64 * line), 1);
  return {current_, &current_->slots[used_ - count], count};
}

bool Journal::is_last(const Place& place) const {
  return place.chunk && place.chunk == current_ && place.slot + place.count == current_->slots + used_;
}

Place Journal::resize(Place last, size_t count) {
  for (size_t i = count; i < last.count; ++i) last.slot[i].type = SlotType::Empty;
  used_ = used_ - last.count + count;
  last.count = count;
  return last;
}

void Journal::erase(Place& place) {
  if (!place.chunk) return;
  std::for_each(place.slot, place.slot + place.count, [](Slot& slot) { slot.type = SlotType::Empty; });
  if (is_last(place)) used_ -= place.count;
  place = {};
}

void Journal::count_lost() {
  if (header_) ++header_->lost;
}

void Journal::seal() {
  if (header_) header_->sealed = 1;
}

void Journal::unlock() {
  // Closing is not enough: a thread that is still in CUDA keeps its chunk mapped, and a mapping holds the lock.
  if (is_ours(lock_)) flock(lock_, LOCK_UN);
}

}  // namespace allotrace
