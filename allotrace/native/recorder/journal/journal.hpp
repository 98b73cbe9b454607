// A file of slots, written through a mapping so that the kernel keeps what a dying process wrote.
// Not thread-safe: the recorder's lock guards it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "recorder/os/messages.hpp"
#include "records.hpp"
#include "size_cap.hpp"

namespace allotrace {

// One mapped stretch of the file. It is unmapped once it is full and no open call still has a slot in it.
class Chunk {
 public:
  static constexpr size_t kSlots = kChunkSlots;
  static constexpr size_t kBytes = kSlots * kSlotBytes;

  explicit Chunk(Slot* slots);
  Chunk(const Chunk&) = delete;
  ~Chunk();

  // From now on, a call that is still open writes to memory that nobody reads.
  void detach();

  Slot* const slots;

 private:
  const pid_t owner_;
};

// Where a record was put. `chunk` is null when it was not put in the file; with a `count`, it was counted as lost.
struct Place {
  std::shared_ptr<Chunk> chunk;
  Slot* slot = nullptr;
  size_t count = 0;
};

class Journal {
 public:
  // Nothing is created until `open`; slots taken before then wait in memory.
  Journal(std::string path, int64_t started);
  Journal(const Journal&) = delete;
  ~Journal();

  void open();
  bool is_open() const { return header_ != nullptr; }
  bool has_failed() const { return failed_; }
  size_t waiting() const { return waiting_.size(); }
  const std::string& path() const { return path_; }

  // Room for `count` adjacent slots, valid until the next call. `slot` is null once the journal has failed.
  Place take(size_t count);
  bool is_last(const Place& place) const;
  bool has_room(size_t count) const { return !failed_ && used_ + count <= Chunk::kSlots; }
  // Lengthens or shortens the last record. There must be room.
  Place resize(Place last, size_t count);
  // Empties the slots, and takes them back if nothing follows them.
  void erase(Place& place);

  void count_lost();
  void seal();
  // Lets a reader convert the journal. A forked child must not call this: the lock is its parent's too.
  void unlock();

  template <class Record>
  static void put(Slot* slot, const Record& record) {
    static_assert(sizeof(Record) <= kSlotBytes);
    std::memcpy(slot->bytes, reinterpret_cast<const char*>(&record) + 1, sizeof(Record) - 1);
    std::atomic_signal_fence(std::memory_order_release);
    slot->type = record.type;
  }

 private:
  bool grow(int file);
  bool grow();
  void fail(int error);
  bool is_ours(int file) const;

  const std::string path_;
  const int64_t started_;
  std::vector<Slot> waiting_;
  std::shared_ptr<Chunk> first_, current_;
  HeaderSlot* header_ = nullptr;
  std::unique_ptr<SizeCap> cap_;
  size_t used_ = 0;
  off_t length_ = 0;
  int lock_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  bool failed_ = false;
};

}  // namespace allotrace
