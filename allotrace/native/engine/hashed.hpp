// A hash table for what is looked up at every event. Unlike std::unordered_map, it allocates only to grow.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace allotrace {

// Inserting or erasing moves the values.
template <class Value>
class Hashed {
 public:
  bool count(uint64_t key) const { return slots_[slot_of(key)].is_used; }

  const Value* find(uint64_t key) const {
    const Slot& slot = slots_[slot_of(key)];
    return slot.is_used ? &slot.value : nullptr;
  }

  Value* find(uint64_t key) { return const_cast<Value*>(std::as_const(*this).find(key)); }

  Value& operator[](uint64_t key) {
    Slot& slot = slots_[slot_of(key)];
    if (slot.is_used) return slot.value;
    if (4 * size_ >= slots_.size()) return grow(), (*this)[key];
    ++size_;
    return (slot = {key, true}).value;
  }

  // Returns the value that it had, or an empty one.
  Value erase(uint64_t key) {
    size_t hole = slot_of(key);
    if (!slots_[hole].is_used) return {};
    const Value value = slots_[hole].value;
    // A search ends at a hole, so the entries that had to pass this slot move back.
    for (size_t next = (hole + 1) & mask_; slots_[next].is_used; next = (next + 1) & mask_) {
      if (((next - home_of(slots_[next].key)) & mask_) >= ((next - hole) & mask_)) {
        slots_[std::exchange(hole, next)] = slots_[next];
      }
    }
    slots_[hole].is_used = false;
    --size_;
    return value;
  }

 private:
  struct Slot {
    uint64_t key = 0;
    bool is_used = false;
    Value value = {};
  };

  size_t home_of(uint64_t key) const { return (key ^ key >> 21) * 0x9E3779B97F4A7C15 >> __builtin_clzll(mask_); }

  size_t slot_of(uint64_t key) const {
    size_t index = home_of(key);
    while (slots_[index].is_used && slots_[index].key != key) index = (index + 1) & mask_;
    return index;
  }

  void grow() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    mask_ = slots_.size() - 1;
    for (const Slot& slot : old) {
      if (slot.is_used) slots_[slot_of(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);
  size_t size_ = 0, mask_ = 15;
};

}  // namespace allotrace
