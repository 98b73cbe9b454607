// Keeps a journal within a size, by dropping its oldest chunks. What later events still need from them (notes, the
// texts and frames still in use, and the events that began what has not yet ended) moves to the front of the file, and
// a hole is left in between:
//
//     header | kept slots | hole | the latest chunks
//
// trace/journal/size_cap.py reads that.
#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "definitions.hpp"

namespace allotrace {

class Chunk;

class SizeCap {
 public:
  // With this many before it, the kept slots never reach the chunk that they are being copied from.
  static constexpr uint32_t kFirstChunk = 2;

  // In bytes; 0 for no cap.
  static uint64_t in_environment();
  // How many slots of texts and frames make a generation; see definitions.hpp. With no cap, it bounds only memory.
  static int32_t generation_slots(uint64_t cap);

  // Null if the run has no cap, or its file system cannot make holes.
  static std::unique_ptr<SizeCap> create(uint64_t bytes, int file, HeaderSlot& header);
  SizeCap(uint64_t bytes, HeaderSlot& header);

  // Call it with each new chunk. Returns an errno, or 0.
  int make_room(int file, const std::shared_ptr<Chunk>& newest);

 private:
  // The beginning's op, what it began (an address or an id), and a block's pool.
  using Key = std::tuple<Op, uint64_t, int16_t>;
  struct Begun {
    uint32_t slot;    // among the kept ones; 0 until it has been copied there
    uint32_t source;  // its slot in the chunk that is being dropped
    int16_t device;
    uint64_t size;
    int64_t time;
    std::vector<int32_t> references;  // its name, label and stack, and its records' texts
    std::vector<uint32_t> records;    // the kept slots of the side records that are about it
  };
  using Open = std::map<Key, Begun>;

  bool is_over() const;
  int drop_oldest(int file);
  int remove_old_definitions(int file, uint32_t next_chunk);
  uint32_t take_slot(Cut& cut);
  void track(const EventSlot& event, uint32_t index);
  Begun* subject_of(const Slot& slot);
  void end_block(const EventSlot& event);
  Open::iterator end(Open::iterator entry);
  void end(const Key& key);

  const int32_t generation_slots_;
  int32_t first_current_id_ = 0;
  Definitions definitions_;
  HeaderSlot& header_;
  std::deque<std::weak_ptr<Chunk>> chunks_;
  Open open_;
  std::map<int64_t, Begun*> by_time_;
  std::vector<Slot> oldest_;
  std::vector<Key> new_keys_;
  std::vector<uint32_t> ended_;  // kept slots that are emptied once the cut has moved
  std::set<uint32_t> spare_;     // those that have been
};

}  // namespace allotrace
