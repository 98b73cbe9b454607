// The journal's records. trace/journal/records.py declares and explains them.
#pragma once

#include <cstring>

#include "generated/journal.hpp"
#include "schema.hpp"

namespace allotrace {

struct alignas(8) Slot {
  SlotType type;
  uint8_t bytes[kSlotBytes - 1];

  template <class Record>
  Record as() const {
    Record record;
    std::memcpy(static_cast<void*>(&record), this, sizeof record);
    return record;
  }
};
static_assert(sizeof(Slot) == kSlotBytes);

}  // namespace allotrace
