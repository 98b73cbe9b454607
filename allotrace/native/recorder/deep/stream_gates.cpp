#include "stream_gates.hpp"

#include <sys/mman.h>

namespace allotrace::deep {

bool StreamGates::set_up() {
  const size_t bytes = kSlots * sizeof(GateSlot);
  void* host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // After a fork, copy-on-write could move us off the page that the device watches, and no gate would open again.
  if (host == MAP_FAILED || madvise(host, bytes, MADV_DONTFORK)) return false;
  slots_ = static_cast<GateSlot*>(host);
  return !driver().cuMemHostRegister_v2(host, bytes, CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_PORTABLE) &&
         !driver().cuMemHostGetDevicePointer_v2(&slots_on_device_, host, 0);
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
