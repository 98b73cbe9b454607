// Puts a journal back at its path after the program has removed or renamed it, or its folder. Training scripts clear
// their output folder as they start.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <utility>

#include "journal.hpp"
#include "recorder/recorder.hpp"

namespace allotrace {
namespace {

// Checks take one part in 4,000 of the run, however slow the file system is. A quiet program saves up a few, and only a
// few, or each burst of work after a pause would pay for the pause.
constexpr int64_t kCheckSpacing = 4000, kSavedChecks = 32;
constexpr int64_t kRetryNanoseconds = 60'000'000'000;

int64_t compacted_length(int file) {
  int64_t length = 0;
  return pread(file, &length, sizeof length, offsetof(HeaderSlot, compacted)) == sizeof length ? length : 0;
}

// The compactor goes on meanwhile. It takes slots away only once the batches that replace them count, and those never
// change, so it is enough to copy the new batches afterwards.
int copy_journal(int from, int to) {
  const int64_t before = compacted_length(from);
  if (const int error = copy_sparse(from, to)) return error;
  const int64_t after = compacted_length(from);
  if (after == before) return 0;
  if (const int error = copy_range(from, to, std::max<off_t>(before, Chunk::kBytes), after)) return error;
  return pwrite(to, &after, sizeof after, offsetof(HeaderSlot, compacted)) == sizeof after ? 0 : EIO;
}

// Copies `from` into the draft `to`, and gives the draft its name.
int fill_draft(int from, int to, const std::string& path) {
  if (const int error = copy_journal(from, to)) return error;
  return rename(Journal::draft_of(path).c_str(), path.c_str()) ? errno : 0;
}

}  // namespace

void Chunk::move(int from, int to) {
  if (is_detached_) return;
  void* const old = mmap(nullptr, kBytes, PROT_READ, MAP_SHARED, from, offset);
  if (mmap(slots, kBytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED, to, offset) == MAP_FAILED) detach();
  madvise(slots, kBytes, MADV_DONTFORK);
  if (old == MAP_FAILED) return;
  // Calls are completed without the lock, so some were completed in the old file after it was copied.
  const auto* before = static_cast<const EventSlot*>(old);
  auto* after = reinterpret_cast<EventSlot*>(slots);
  for (size_t i = 0; i < kSlots; ++i) {
    if (after[i].type != SlotType::Event) continue;
    if (before[i].duration && !after[i].duration) after[i].duration = before[i].duration;
    if (before[i].result != kPending) after[i].result = before[i].result;
    if (after[i].flags & ~before[i].flags) after[i].flags &= before[i].flags;
  }
  munmap(old, kBytes);
}

int Journal::restore() {
  if (!is_ours(file_)) return EBADF;
  if (!move_to(file_, path_)) {
    // Held from before the copy: a chunk whose last open call ends meanwhile would be unmapped, and that end lost.
    std::vector<std::shared_ptr<Chunk>> chunks;
    for (const std::weak_ptr<Chunk>& mapped : mapped_) {
      if (auto chunk = mapped.lock()) chunks.push_back(std::move(chunk));
    }
    const int copy = create_draft(path_);
    if (copy < 0) return errno;
    if (const int error = fill_draft(file_, copy, path_)) {
      unlink(draft_of(path_).c_str());
      close(copy);
      return error;
    }
    for (const auto& chunk : chunks) chunk->move(file_, copy);
    close(std::exchange(file_, copy));
    id_ = FileId::of(copy);
    tell_launcher();
  }
  folder_ = FileId::of(folder_of(path_));
  return 0;
}

// A missing folder is not made here, since the program's own mkdir would then fail.
void Journal::check_path(int64_t now) {
  const auto began = std::chrono::steady_clock::now();
  const std::string folder = is_in_place() ? "" : folder_of(path_);
  const FileId found = folder.empty() ? FileId{} : FileId::of(folder);
  const bool can_restore = found && (!(found == folder_) || is_at_rest(folder));
  const int64_t cost = std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
  // The lesser of two, because one may have been preempted.
  const int64_t usual_cost = std::min(cost, std::exchange(last_check_cost_, cost));
  const int64_t spacing = std::max<int64_t>(1, usual_cost * kCheckSpacing);
  const int64_t earned = (now - std::exchange(last_check_, now)) / spacing;
  checks_owed_ = std::clamp<int64_t>(checks_owed_ - earned + 1, 1, kSavedChecks);
  next_check_ = checks_owed_ < kSavedChecks ? now : now + spacing;
  if (const int error = can_restore ? restore() : 0; error && error != ENOENT) next_check_ = now + kRetryNanoseconds;
}

bool Journal::restore_at_end() {
  if (is_in_place()) return true;
  int error = make_folders(folder_of(path_), folder_mode_);
  if (!error && !(error = restore())) return true;
  say(path_ + " was moved or removed, and cannot be put back: " +
      (error == EBADF ? "the program also closed it" : std::strerror(error)) + ".");
  return false;
}

std::string Journal::readable_path() const { return is_in_place() || !is_ours(file_) ? path_ : reopenable_path(file_); }

// recording/journal_keeper.py listens. A journal that could not be made is announced too, with no descriptor.
void Journal::tell_launcher() const {
  const char *name = std::getenv("ALLOTRACE_KEEPER"), *run = std::getenv("ALLOTRACE_RUN");
  sockaddr_un address{AF_UNIX, {}};
  if (!name || !run) return;
  const size_t length = std::string_view(name).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  std::string text = std::string(run) + '\0' + path_;
  iovec data{text.data(), text.size()};
  msghdr message{&address, socklen_t(offsetof(sockaddr_un, sun_path) + 1 + length), &data, 1, nullptr, 0, 0};
  // Opened anew, since a duplicate would keep our lock after we have died.
  const int file = is_open() ? ::open(reopenable_path(file_).c_str(), O_RDONLY | O_CLOEXEC) : -1;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof file)] = {};
  if (file >= 0) {
    message.msg_control = control, message.msg_controllen = sizeof control;
    cmsghdr* const rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof file), rights->cmsg_level = SOL_SOCKET, rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  }
  if (const int channel = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); channel >= 0) {
    sendmsg(channel, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(channel);
  }
  if (file >= 0) close(file);
}

// For the launcher: the same for the journal of a process that has died. Returns an errno, or 0.
ALLOTRACE_EXPORT int allotrace_restore_journal(int file, const char* path) {
  if (const int error = make_folders(folder_of(path))) return error;
  if (move_to(file, path)) return 0;
  const int copy = Journal::create_draft(path);
  if (copy < 0) return errno;
  const int error = fill_draft(file, copy, path);
  if (error) unlink(Journal::draft_of(path).c_str());
  close(copy);
  return error;
}

}  // namespace allotrace
