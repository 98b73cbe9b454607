// A gate holds a stream at one point until the host opens it. Both sides use plain memory, so the host needs no CUDA
// call to see that the stream has arrived or to let it through. A host function would do the same job, but all of a
// process's share one thread, which the program's own may block.
#pragma once

#include <optional>

#include "recorder/cuda/driver.hpp"

namespace allotrace::deep {

// Each word holds the ticket of the slot's latest use that got so far.
struct GateSlot {
  std::atomic<uint32_t> issued, reached, opened;
};

class Gate {
 public:
  Gate(GateSlot& slot, uint32_t ticket) : slot_(&slot), ticket_(ticket) {}

  // Whether the stream has finished everything before the gate.
  bool is_reached() const { return slot_->reached == ticket_; }
  // Call it exactly once, before or after the stream arrives.
  void open() const { slot_->opened = ticket_; }

 private:
  GateSlot* slot_;
  uint32_t ticket_;
};

// The gates of one context.
class StreamGates {
 public:
  bool set_up();
  // Puts a closed gate at the end of the stream. Empty if all are in use, or the driver refuses.
  std::optional<Gate> enqueue(CUstream stream);

 private:
  static constexpr size_t kSlots = 256;

  GateSlot* take_slot();

  GateSlot* slots_ = nullptr;
  CUdeviceptr slots_on_device_ = 0;
};

}  // namespace allotrace::deep
