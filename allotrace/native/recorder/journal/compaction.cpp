// The recorder's part in compaction. A process of its own, trace/journal/compactor.py, does the work, and nothing here
// ever waits for it. We only leave it room, start it, and tell it which slots will not change any more.
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>

#include "journal.hpp"
#include "recorder/os/detached_process.hpp"

namespace allotrace {
namespace {

// A shorter journal is converted at exit in about the time that a compactor takes to start.
constexpr off_t kStartLength = (1 + kGapChunks + 32) * Chunk::kBytes;
// Few calls stay open for as long as other threads take to fill this much.
constexpr off_t kUnsettledLength = 8 * Chunk::kBytes;

bool is_switched_off() {
  const char* setting = std::getenv("ALLOTRACE_COMPACT");
  const std::string_view word = setting ? setting : "";
  return word == "0" || word == "off" || word == "no" || word == "false";
}

}  // namespace

// The environment is copied now, since another thread may be changing it when the compactor is due.
void Journal::allow_compactor(const std::string& python) {
  if (python.empty() || cap_bytes_ || is_switched_off()) return;
  // As in child_python.py, which keeps the program's folder out of the path.
  const char* start =
      "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_module(sys.argv.pop(1), "
      "run_name='__main__')";
  compactor_command_ = {python, "-c", start, "allotrace.recording.compact", path_};
  compactor_environment_ = {"ALLOTRACE=0", "OPENBLAS_NUM_THREADS=1"};
  for (char** entry = environ; entry && *entry; ++entry) {
    const std::string_view name = std::string_view(*entry).substr(0, std::strcspn(*entry, "="));
    if (name != "ALLOTRACE" && name != "OPENBLAS_NUM_THREADS") compactor_environment_.emplace_back(*entry);
  }
}

// Holes do not shorten a file, so they are of no use under a limit on its length.
void Journal::leave_gap(int file) {
  rlimit limit;
  const bool is_limited = getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur != RLIM_INFINITY;
  if (is_limited || punch_hole(file, length_, kGapChunks * Chunk::kBytes)) return compactor_command_.clear();
  length_ += kGapChunks * Chunk::kBytes;
}

void Journal::settle(int file) {
  if (length_ < kStartLength) return;
  if (!header_->settled) {
    if (start_detached(compactor_command_, compactor_environment_, reopenable_path(file))) {
      return compactor_command_.clear();
    }
    header_->version = kCompactedVersion;
  }
  const off_t settled = length_ - kUnsettledLength;
  for (const std::weak_ptr<Chunk>& mapped : mapped_) {
    const std::shared_ptr<Chunk> chunk = mapped.lock();
    if (!chunk || chunk->offset >= settled || chunk->is_settled.exchange(true)) continue;
    // A batch may be written where it lies. None is written over the first chunk, whose header we still need.
    if (chunk != first_) chunk->detach();
  }
  __atomic_store_n(&header_->settled, settled, __ATOMIC_RELEASE);
}

}  // namespace allotrace
