// A hash table for what is looked up at every event.
//
// Between two events the program pushes our data out of the processor's caches. A lookup here reads one cache line,
// where std::unordered_map follows three pointers. Programs repeat themselves, so it also starts to fetch the entry
// that was wanted next the last time.
#pragma once

#include <cstdint>
#include <utility>

#include "recorder/os/arena.hpp"

namespace allotrace {

// A pointer to a value is valid until the next `put` or `clear`.
template <class Value>
class FlatMap {
 public:
  Value* find(uint64_t key) {
    Entry* const entry = size_ ? &place_of(key) : nullptr;
    if (!entry || !entry->is_used) return nullptr;
    const uint16_t index = entry - entries_.data();  // cut short in a huge table, which only spoils the guess
    if (index != last_) entries_[std::exchange(last_, index)].next = index;
    __builtin_prefetch(&entries_[entry->next]);
    return &entry->value;
  }

  Value& put(uint64_t key, const Value& value) {
    if (4 * size_ >= entries_.size()) grow();  // each collision is a branch that the processor guesses wrong
    Entry& entry = place_of(key);
    size_ += !entry.is_used;
    entry = {key, value, true, 0};
    return entry.value;
  }

  size_t size() const { return size_; }
  void clear() { *this = {}; }

 private:
  // No entry lies across two cache lines.
  struct alignas(sizeof(Value) <= 4 ? 16 : sizeof(Value) <= 16 ? 32 : 64) Entry {
    uint64_t key;
    Value value;
    bool is_used;
    uint16_t next;
  };

  Entry& place_of(uint64_t key) {
    size_t at = key * 0x9E3779B97F4A7C15 >> (64 - bits_);
    while (entries_[at].is_used && entries_[at].key != key) at = (at + 1) & ((size_t{1} << bits_) - 1);
    return entries_[at];
  }

  ALLOTRACE_APART void grow() {
    const arena::Vector<Entry> old = std::exchange(entries_, arena::Vector<Entry>(size_t{2} << bits_));
    ++bits_;
    for (const Entry& entry : old) {
      if (entry.is_used) place_of(entry.key) = entry;
    }
  }

  arena::Vector<Entry> entries_;
  uint32_t size_ = 0, bits_ = 3;
  uint16_t last_ = 0;
};

}  // namespace allotrace
