// Keeps a journal within a size, by dropping its oldest chunks. What later events still need from them (texts, frames,
// and the events that began what has not yet ended) moves to the front of the file, and a hole is left in between:
//
//     header | kept slots | hole | the latest chunks
//
// trace/journal/size_cap.py reads that.
#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "records.hpp"

namespace allotrace {

class Chunk;

class SizeCap {
 public:
  // With this many before it, the kept slots never reach the chunk that they are being copied from.
  static constexpr uint32_t kFirstChunk = 2;

  // Null if the run has no cap, or its file system cannot make holes.
  static std::unique_ptr<SizeCap> from_environment(int file, HeaderSlot& header);
  SizeCap(uint64_t bytes, HeaderSlot& header);

  // Call it with each new chunk. Returns an errno, or 0.
  int make_room(int file, const std::shared_ptr<Chunk>& newest);

 private:
  // The beginning's op, what it began (an address or an id), and a block's pool.
  using Key = std::tuple<Op, uint64_t, int16_t>;
  struct Begun {
    uint32_t slot;  // among the kept ones; 0 while it lies only in the chunk at hand
    uint32_t source;
    int16_t device;
    uint64_t size;
  };
  using Open = std::map<Key, Begun>;

  int drop_oldest(int file);
  void follow(const EventSlot& event, uint32_t index);
  void end_block(const EventSlot& event);
  Open::iterator end(Open::iterator entry);
  void end(const Key& key);

  const size_t max_chunks_;
  HeaderSlot& header_;
  std::deque<std::weak_ptr<Chunk>> chunks_;
  Open open_;
  std::vector<Slot> oldest_;
  std::vector<Key> new_keys_;
  std::vector<uint32_t> ended_, spare_;  // kept slots that are to be emptied, and those that have been
};

}  // namespace allotrace
