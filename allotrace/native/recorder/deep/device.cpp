#include "device.hpp"

namespace allotrace::deep {
namespace {

const char kProbes[] =
#include "probes.ptx.inc"
    ;

}  // namespace

bool Device::set_up() {
  const Driver& d = driver();
  CUmodule module;
  if (d.cuModuleLoadData(&module, kProbes) || !gates.set_up()) return false;
  const char* names[kKernels] = {"before_work", "after_work", "find_poison", "report_poison"};
  for (int i = 0; i < kKernels; ++i) {
    if (d.cuModuleGetFunction(&kernels_[i], module, names[i])) return false;
  }
  const size_t device_bytes = kSlots * sizeof(Scratch) + kCounters * sizeof(Counter);
  const MappedMemory answers = map_to_device(kSlots * sizeof(Answer));
  CUdeviceptr memory;
  if (!answers || d.cuMemAlloc_v2(&memory, device_bytes) || d.cuStreamCreate(&own_stream, CU_STREAM_NON_BLOCKING) ||
      d.cuMemsetD32Async(memory, 0, device_bytes / 4, own_stream) || d.cuStreamSynchronize(own_stream)) {
    return false;
  }
  scratch_ = reinterpret_cast<Scratch*>(memory);
  counters = reinterpret_cast<Counter*>(scratch_ + kSlots);
  answers_ = reinterpret_cast<Answer*>(answers.on_host);
  answers_on_device_ = reinterpret_cast<Answer*>(answers.on_device);
  for (int i = kSlots; i-- > 0;) free_.push_back(i);
  return true;
}

Device* Device::current() {
  return PerContext<Device>::current(
      "deep recording cannot run its kernels on a device, so contents are not watched there.");
}

bool Device::collect(Thread& thread, bool out_of_order) {
  bool awaits = false;
  PerContext<Device>::for_each([&](Device& device) { awaits |= device.collect_answers(thread, out_of_order); });
  return awaits;
}

bool Device::collect_answers(Thread& thread, bool out_of_order) {
  const std::lock_guard lock(mutex_);
  bool awaits = false;
  for (auto it = awaited_.begin(); it != awaited_.end();) {
    if (!__atomic_load_n(&answers_[it->index].is_done, __ATOMIC_ACQUIRE)) {
      awaits |= it++->epoch == thread.epoch;
      if (out_of_order) continue;
      break;
    }
    if (it->epoch == thread.epoch) it->reader(thread, answers_[it->index]);
    free_.push_back(it->index);
    it = awaited_.erase(it);
  }
  return awaits;
}

Device::Slot Device::take_slot(Thread& thread) {
  if ((std::lock_guard(mutex_), free_.empty())) collect_answers(thread, true);
  const std::lock_guard lock(mutex_);
  if (free_.empty()) return {};
  const int index = free_.back();
  free_.pop_back();
  answers_[index].is_done = 0;
  return {scratch_ + index, answers_on_device_ + index, index};
}

void Device::give_back(const Slot& slot) {
  const std::lock_guard lock(mutex_);
  if (slot.index != kNone) free_.push_back(slot.index);
}

void Device::await(const Slot& slot, Epoch epoch, Reader reader) {
  const std::lock_guard lock(mutex_);
  awaited_.push_back({slot.index, epoch, std::move(reader)});
}

CUevent Device::event_of(int32_t stream) {
  if (const std::lock_guard lock(mutex_); stream_events_.count(stream)) return stream_events_[stream];
  CUevent event = nullptr;
  driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
  const std::lock_guard lock(mutex_);
  return stream_events_.try_emplace(stream, event).first->second;
}

std::vector<CUevent> Device::stream_events() {
  const std::lock_guard lock(mutex_);
  std::vector<CUevent> events;
  for (const auto& entry : stream_events_) events.push_back(entry.second);
  return events;
}

void write_observation(Thread& thread, Op op, int64_t time, uint64_t address, uint64_t size, int64_t value,
                       Memory memory, const std::string& label) {
  Event event;
  init_event(event, thread, op);
  event.source = time, event.address = address, event.size = size, event.value = value, event.memory = memory;
  event.result = event.within = 0;
  const Lock lock(Recorder::get().mutex());
  event.label = Recorder::get().id_of(label, lock);
  if (thread.epoch == Recorder::get().epoch()) Recorder::get().write(event, lock);
}

}  // namespace allotrace::deep
