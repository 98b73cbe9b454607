// What deep recording keeps in each context: its kernels, and a ring of slots for their answers.
// Nothing here waits for the program's work, since that may be waiting for the host.
#pragma once

#include <deque>
#include <functional>

#include "probe_layout.hpp"
#include "recorder/cuda/contexts.hpp"
#include "stream_gates.hpp"

namespace allotrace::deep {

class Device {
 public:
  enum Kernel { BeforeWork, AfterWork, FindPoison, ReportPoison, kKernels };
  using Reader = std::function<void(Thread&, const Answer&)>;

  struct Slot {
    Scratch* scratch = nullptr;  // on the device
    Answer* answer = nullptr;    // as the device sees it
    int index = kNone;
  };

  // The current context's; null if our kernels cannot run there.
  static Device* current();
  // Reads the answers that have come, in every context. Returns whether any is still awaited. It stops at the first
  // that has not come, unless `out_of_order`.
  static bool collect(Thread& thread, bool out_of_order = false);

  // Empty when all are in use.
  Slot take_slot(Thread& thread);
  void give_back(const Slot& slot);
  void await(const Slot& slot, Epoch epoch, Reader reader);

  template <class Parameters>
  bool launch(Kernel kernel, unsigned blocks, CUstream stream, Parameters& parameters) const {
    void* arguments[] = {&parameters};
    return !driver().cuLaunchKernel(kernels_[kernel], blocks, 1, 1, kSamples, 1, 1, 0, stream, arguments, nullptr);
  }

  CUevent event_of(int32_t stream);  // one for each of the program's streams
  std::vector<CUevent> stream_events();

  Counter* counters = nullptr;
  CUstream own_stream = nullptr;
  StreamGates gates;

 private:
  static constexpr int kSlots = 512;
  struct Awaited {
    int index;
    Epoch epoch;
    Reader reader;
  };

  friend PerContext<Device>;
  bool set_up();
  bool collect_answers(Thread& thread, bool out_of_order);

  CUfunction kernels_[kKernels] = {};
  Scratch* scratch_ = nullptr;
  Answer *answers_ = nullptr, *answers_on_device_ = nullptr;
  std::mutex mutex_;
  std::vector<int> free_;
  std::deque<Awaited> awaited_;
  std::unordered_map<int32_t, CUevent> stream_events_;
};

// Records what a probe saw of the event that began at `time`.
void write_observation(Thread& thread, Op op, int64_t time, uint64_t address, uint64_t size, int64_t value = 0,
                       Memory memory = Memory::Unknown, const std::string& label = "");

}  // namespace allotrace::deep
