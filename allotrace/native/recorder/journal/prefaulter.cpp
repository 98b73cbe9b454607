#include "prefaulter.hpp"

#include <linux/magic.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include <algorithm>

#include "journal.hpp"
#include "recorder/os/background_thread.hpp"

namespace allotrace {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which the headers of an old system lack
// The program's own mmap waits for a piece.
constexpr size_t kPieceBytes = 64 << 10;
static_assert(Chunk::kBytes % kPieceBytes == 0);

struct Job {
  std::shared_ptr<Chunk> fresh, full;
};

// Elsewhere, each page may be fetched from a server.
bool is_local(int file) {
  constexpr uint32_t kXfs = 0x58465342, kOverlay = 0x794C7630;
  constexpr uint32_t kLocal[] = {EXT4_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC, kXfs, kOverlay};
  struct statfs system;
  return !fstatfs(file, &system) && std::count(std::begin(kLocal), std::end(kLocal), uint32_t(system.f_type));
}

bool has_one_core() {
  cpu_set_t cores;
  return !sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) == 1;
}

}  // namespace

struct Prefaulter::Mailbox {
  Mailbox() { sem_init(&posted, 0, 0); }
  ~Mailbox() { delete job.load(); }

  sem_t posted;
  std::atomic<Job*> job{nullptr};
  std::atomic<bool> is_closed{false};
};

bool populate(void* start, size_t length) { return !madvise(start, length, kPopulateWrite); }

std::unique_ptr<Prefaulter> Prefaulter::create(int file, const Chunk& mapped) {
  if (!is_local(file) || has_one_core() || !populate(mapped.slots, 1)) return nullptr;
  auto made = std::make_unique<Prefaulter>();
  auto* const threads_own = new std::shared_ptr(made->mailbox_ = std::make_shared<Mailbox>());
  if (start_background_thread(serve, threads_own)) return made;
  delete threads_own;
  return nullptr;
}

Prefaulter::~Prefaulter() {
  mailbox_->is_closed = true;
  sem_post(&mailbox_->posted);
}

void Prefaulter::hand_over(std::shared_ptr<Chunk> fresh, std::shared_ptr<Chunk> full) {
  madvise(fresh->slots, Chunk::kBytes, MADV_RANDOM);  // or the writer's first fault would make the whole chunk
  delete mailbox_->job.exchange(new Job{std::move(fresh), std::move(full)});
  sem_post(&mailbox_->posted);
}

void* Prefaulter::serve(void* argument) {
  pthread_setname_np(pthread_self(), "allotrace");
  const std::unique_ptr<std::shared_ptr<Mailbox>> owner(static_cast<std::shared_ptr<Mailbox>*>(argument));
  for (Mailbox& mailbox = **owner; !mailbox.is_closed; sem_wait(&mailbox.posted)) {
    const std::unique_ptr<Job> job(mailbox.job.exchange(nullptr));
    for (size_t at = 0; job && at < Chunk::kBytes && !mailbox.job && !mailbox.is_closed; at += kPieceBytes) {
      populate(reinterpret_cast<char*>(job->fresh->slots) + at, kPieceBytes);
    }
    // An idle thread may hold the full chunk, and be the one to unmap it. This is the slow part of that.
    if (job && job->full) madvise(job->full->slots, Chunk::kBytes, MADV_DONTNEED);
  }
  return nullptr;
}

}  // namespace allotrace
