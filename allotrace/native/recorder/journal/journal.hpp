// A file of slots, written through a mapping so that the kernel keeps what a dying process wrote.
// Not thread-safe: the recorder's lock guards it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "prefaulter.hpp"
#include "recorder/os/arena.hpp"
#include "recorder/os/files.hpp"
#include "recorder/os/messages.hpp"
#include "records.hpp"
#include "size_cap.hpp"

namespace allotrace {

// One mapped stretch of the file. It is unmapped once it is full and no `Place` holds it.
class Chunk {
 public:
  static constexpr size_t kSlots = kChunkSlots;
  static constexpr size_t kBytes = kSlots * kSlotBytes;

  Chunk(Slot* slots, off_t offset);
  Chunk(const Chunk&) = delete;
  ~Chunk();

  // From now on, a call that is still open writes to memory that nobody reads.
  void detach();
  // Maps the file `to`, a copy of `from`, at the same address.
  void move(int from, int to);

  Slot* const slots;
  const off_t offset;
  // The compactor may have read it, so a change to one of its events needs an amendment. Read this after the change.
  std::atomic<bool> is_settled{false};

 private:
  const pid_t owner_;
  bool is_detached_ = false;
};

// Where a record was put. `chunk` is null when it was not put in the file; with a `count`, it was counted as lost.
struct Place {
  Chunk* chunk = nullptr;
  Slot* slot = nullptr;
  size_t count = 0;
  // It outlasts `clear`. The next record nearly always goes to the same chunk, which spares two atomic instructions.
  std::shared_ptr<Chunk> held;

  void clear() { chunk = nullptr, count = 0; }
};

class Journal : public arena::Resident {
 public:
  // Nothing is created until `open`; slots taken before then wait in memory.
  // `had_folder`: the path's folder is known to have existed, so if it is missing, the program removed it.
  Journal(std::string path, int64_t started, bool had_folder);
  Journal(const Journal&) = delete;
  ~Journal();

  // Before `open`: once the journal has grown, this Python compacts it.
  void allow_compactor(const std::string& python);
  ALLOTRACE_COLD void open();
  bool is_open() const { return header_ != nullptr; }
  bool has_failed() const { return failed_; }
  uint64_t cap_bytes() const { return cap_bytes_; }
  size_t waiting() const { return waiting_.size(); }
  const std::string& path() const { return path_; }

  // Call it with each event's time. Now and then it checks that the file is still at its path, and puts it back.
  void stay_in_place(int64_t now) {
    if (now >= next_check_ && is_open()) check_path(now);
  }
  // Puts the file back now, and makes its folder if need be. Says why if it cannot.
  bool restore_at_end();
  // A path by which this process can read the file, even while it is not in place.
  std::string readable_path() const;

  // A journal gets its name once it is locked and has a header, so that no reader takes it for a dead or corrupt one.
  static std::string draft_of(const std::string& path) { return path + ".new"; }
  static int create_draft(const std::string& path);

  // Room for `count` adjacent slots, valid until the next call. Null once the journal has failed.
  Slot* take_slots(size_t count);
  // Of the slots that were just taken, for a record that is changed later.
  void note_place(Place& place, Slot* slot, size_t count) const {
    if (slot) place.held = current_, place.chunk = current_.get();
    place.slot = slot, place.count = count;
  }
  bool is_last(const Place& place) const;
  bool has_room(size_t count) const { return !failed_ && count <= room_; }
  // Lengthens or shortens the last record. There must be room.
  void resize(Place& last, size_t count);
  // Empties the slots, and takes them back if nothing follows them.
  void erase(Place& place);

  // Null until the journal is open.
  HeaderSlot* header() const { return header_; }

  ALLOTRACE_COLD void fail(int error);
  void count_lost();
  void seal();
  // Lets a reader convert the journal. A forked child must not call this: the lock is its parent's too.
  void unlock();

  template <class Record>
  static void put(Slot* slot, const Record& record) {
    constexpr size_t kWord = 8;  // the first has the type, and so is stored last
    static_assert(kWord <= sizeof(Record) && sizeof(Record) <= kSlotBytes);
    const char* const from = reinterpret_cast<const char*>(&record);
    std::memcpy(reinterpret_cast<char*>(slot) + kWord, from + kWord, sizeof(Record) - kWord);
    std::atomic_signal_fence(std::memory_order_release);
    std::memcpy(slot, from, kWord);
  }

 private:
  bool grow(int file);
  bool grow();
  ALLOTRACE_COLD Slot* take_elsewhere(size_t count);
  void move_end(ptrdiff_t slots) { next_ += slots, room_ -= failed_ ? 0 : slots; }
  bool is_ours(int file) const { return FileId::of(file) == id_; }
  bool is_in_place() const { return FileId::of(path_) == id_; }
  ALLOTRACE_COLD void check_path(int64_t now);
  int restore();
  void tell_launcher() const;
  void leave_gap(int file);
  void settle(int file);

  // What every event needs comes first, to share cache lines.
  Slot* next_ = nullptr;  // in `current_`
  size_t room_ = 0;       // the slots from there on; none until the journal is open, or once it has failed
  HeaderSlot* header_ = nullptr;
  int64_t next_check_ = 0;
  std::shared_ptr<Chunk> current_, first_;
  std::vector<Slot> waiting_;
  const std::string path_;
  const int64_t started_;
  std::vector<std::weak_ptr<Chunk>> mapped_;
  const uint64_t cap_bytes_ = SizeCap::in_environment();
  std::unique_ptr<SizeCap> cap_;
  std::unique_ptr<Prefaulter> prefaulter_;
  size_t chunk_count_ = 0;
  std::vector<std::string> compactor_command_, compactor_environment_;  // no command if there is to be no compactor
  off_t length_ = 0;
  int file_ = -1;
  FileId id_, folder_;
  mode_t folder_mode_ = 0777;
  bool had_folder_;
  int64_t last_check_ = 0, last_check_cost_ = 0, checks_owed_ = 0;
  bool failed_ = false;
};

}  // namespace allotrace
