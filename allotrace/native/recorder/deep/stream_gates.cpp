#include "stream_gates.hpp"

#include "recorder/cuda/contexts.hpp"

namespace allotrace::deep {

bool StreamGates::set_up() {
  const MappedMemory memory = map_to_device(kSlots * sizeof(GateSlot), CU_MEMHOSTREGISTER_PORTABLE);
  slots_ = reinterpret_cast<GateSlot*>(memory.on_host);
  slots_on_device_ = reinterpret_cast<CUdeviceptr>(memory.on_device);
  return bool(memory);
}

// A slot is free once its gate is both opened and reached. Any sooner, its old stream could overwrite the new ticket.
GateSlot* StreamGates::take_slot() {
  for (GateSlot* slot = slots_; slot != slots_ + kSlots; ++slot) {
    uint32_t last = slot->opened;
    if (slot->reached == last && slot->issued.compare_exchange_strong(last, last + 1)) return slot;
  }
  return nullptr;
}

std::optional<Gate> StreamGates::enqueue(CUstream stream) {
  GateSlot* slot = take_slot();
  if (!slot) return std::nullopt;
  const uint32_t ticket = slot->issued;
  const CUdeviceptr on_device = slots_on_device_ + (slot - slots_) * sizeof *slot;
  if (driver().cuStreamWriteValue32_v2(stream, on_device + offsetof(GateSlot, reached), ticket, 0)) {
    slot->reached = ticket;
  } else if (!driver().cuStreamWaitValue32_v2(stream, on_device + offsetof(GateSlot, opened), ticket,
                                              CU_STREAM_WAIT_VALUE_GEQ)) {
    return Gate(*slot, ticket);
  }
  slot->opened = ticket;
  Recorder::get().notice(
      "deep recording cannot pause a stream, so the host's accesses during its copies are not seen.");
  return std::nullopt;
}

}  // namespace allotrace::deep
