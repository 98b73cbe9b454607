#include "definitions.hpp"

#include <algorithm>
#include <utility>

namespace allotrace {
namespace {

// A noisy slot is part of its kernel's name. 0 for none.
int32_t defined_id(const Slot& slot) {
  switch (slot.type) {
    case SlotType::Text:
      return slot.as<TextSlot>().is_note ? 0 : slot.as<TextSlot>().id;
    case SlotType::Frame:
      return slot.as<FrameSlot>().id;
    case SlotType::NoisySlot:
      return slot.as<NoisySlotSlot>().label;
    default:
      return 0;
  }
}

}  // namespace

void Definitions::declare(const Slot& slot) {
  const int32_t id = defined_id(slot);
  if (!id || slot.type == SlotType::NoisySlot) return;
  highest_id_ = std::max(highest_id_, id);
  Definition& definition = by_id_[id];
  if (slot.type == SlotType::Frame) {
    const auto frame = slot.as<FrameSlot>();
    definition.references = {frame.parent, frame.file, frame.function};
  }
}

std::vector<uint32_t>* Definitions::kept_slots(const Slot& slot) {
  const int32_t id = defined_id(slot);
  const auto found = id ? by_id_.find(id) : by_id_.end();
  return found == by_id_.end() ? nullptr : &found->second.slots;
}

void Definitions::add_references(const Slot& slot, std::vector<int32_t>& ids) {
  if (slot.type == SlotType::Event) {
    const auto event = slot.as<EventSlot>();
    ids.insert(ids.end(), {event.name, event.label, event.stack});
  } else if (slot.type == SlotType::Frame) {
    const auto frame = slot.as<FrameSlot>();
    ids.insert(ids.end(), {frame.parent, frame.file, frame.function});
  } else if (slot.type == SlotType::SideRecord) {
    const auto side = slot.as<SideRecordSlot>();
    ids.push_back(side.table);
    for (size_t i = 0; i < side.texts; ++i) {
      std::memcpy(&ids.emplace_back(), side.record + sizeof(Row) + i * sizeof(TextId), sizeof(TextId));
    }
  }
}

void Definitions::remove_unused(int32_t first_current, std::vector<int32_t> used, std::vector<uint32_t>& freed) {
  for (const auto& entry : by_id_) {
    if (entry.first >= first_current) used.push_back(entry.first);
  }
  while (!used.empty()) {
    const auto found = by_id_.find(used.back());
    used.pop_back();
    if (found == by_id_.end() || std::exchange(found->second.is_used, true)) continue;
    used.insert(used.end(), found->second.references.begin(), found->second.references.end());
  }
  for (auto entry = by_id_.begin(); entry != by_id_.end();) {
    if (std::exchange(entry->second.is_used, false)) {
      ++entry;
    } else {
      freed.insert(freed.end(), entry->second.slots.begin(), entry->second.slots.end());
      entry = by_id_.erase(entry);
    }
  }
}

}  // namespace allotrace
