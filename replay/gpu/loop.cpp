// The frequent steps of a replay on the GPU. replay/gpu/steps.py has
// already made each step safe to run. CUDA and the allocator come as function pointers, so nothing is linked here.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <unordered_map>

#include "engine/tables.hpp"
#include "generated/gpu_replay.hpp"

namespace allotrace::replay {
namespace {

constexpr unsigned kEventDisableTiming = 2;
constexpr int kOutOfMemory = -1, kAllocatorFailed = -2;

struct Refused {
  int result;
};

void check(int result) {
  if (result) throw Refused{result};
}

class Loop {
 public:
  Loop(LoopSetting& setting, const Step* steps, const Touch* touches) : s_(setting), steps_(steps), touches_(touches) {}

  std::unordered_map<int32_t, Handle> streams;

  void run(int64_t index, int64_t stop) {
    for (; index < stop && s_.actions >> static_cast<int>(steps_[index].action) & 1; ++index) {
      *s_.position = index;
      if (s_.stamp) s_.stamp(index);
      perform(steps_[index]);
    }
  }

 private:
  struct Timed {
    using Clock = std::chrono::steady_clock;
    ~Timed() { total += std::chrono::duration_cast<std::chrono::nanoseconds>(Clock::now() - began).count(); }
    int64_t& total;
    const Clock::time_point began = Clock::now();
  };

  void perform(const Step& step) {
    const int32_t event = step.other;
    switch (step.action) {
      case Action::Allocate:
        s_.addresses[step.block] = (Timed{s_.allocator_ns}, s_.allocate(step.size, 0, stream_of(step)));
        return;
      case Action::Release:
        if (const uint64_t block = at(step.block, 0)) {
          Timed{s_.allocator_ns}, s_.deallocate(block, step.size, 0, stream_of(step));
        }
        return;
      case Action::SyncStream:
        return check(s_.cuStreamSynchronize(stream_of(step)));
      case Action::SyncDevice:
        return check(s_.cuCtxSynchronize());
      case Action::Record:
        if (!events_.count(event)) check(s_.cuEventCreate(&events_[event], kEventDisableTiming));
        return check(s_.cuEventRecord(events_[event], stream_of(step)));
      // An event that was never recorded, or has been destroyed, holds nothing back.
      case Action::Wait:
        if (events_.count(event)) check(s_.cuStreamWaitEvent(stream_of(step), events_[event], 0));
        return;
      case Action::SyncEvent:
        if (events_.count(event)) check(s_.cuEventSynchronize(events_[event]));
        return;
      case Action::DestroyEvent:
        if (const auto destroyed = events_.extract(event)) check(s_.cuEventDestroy_v2(destroyed.mapped()));
        return;
      case Action::Copy:
        return copy(step);
      case Action::Memset:
        if (const uint64_t target = at(step.block, step.offset); target && step.size) {
          check(s_.cuMemsetD8Async(target, 0, step.size, stream_of(step)));
        }
        return;
      case Action::Launch:
        return launch(step);
      default:  // not among the setting's actions
        return;
    }
  }

  void copy(const Step& step) {
    const uint64_t target = at(step.block, step.offset), source = at(step.other, step.other_offset);
    if (step.size && (target || source)) {
      const uint64_t size = target && source ? step.size : std::min(uint64_t{step.size}, s_.scratch_bytes);
      check(s_.cuMemcpyAsync(target ? target : s_.scratch, source ? source : s_.scratch, size, stream_of(step)));
    }
    if (step.option) check(s_.cuStreamSynchronize(stream_of(step)));
  }

  void launch(const Step& step) {
    uint64_t touched[kTouched] = {};
    void* arguments[kTouched];
    for (size_t i = 0; i < kTouched; ++i) {
      if (i < step.size) touched[i] = at(touches_[step.other + i].block, touches_[step.other + i].offset);
      arguments[i] = &touched[i];
    }
    check(s_.cuLaunchKernel(s_.touch_kernel, 1, 1, 1, 1, 1, 1, 0, stream_of(step), arguments, nullptr));
  }

  // 0 for a block that this process does not have.
  uint64_t at(int32_t block, uint64_t offset) const {
    const uint64_t start = block == kNone ? 0 : s_.addresses[block];
    return start ? start + offset : 0;
  }

  Handle stream_of(const Step& step) const {
    if (step.stream == kNone) return 0;
    const auto found = streams.find(int32_t{step.stream});
    if (found == streams.end()) throw Refused{result::InvalidHandle};
    return found->second;
  }

  LoopSetting& s_;
  const Step* steps_;
  const Touch* touches_;
  std::unordered_map<int32_t, Handle> events_;
};

}  // namespace

// Null if there is no memory for it.
ALLOTRACE_EXPORT int allotrace_loop_new(const View<LoopSetting>* setting, const View<Step>* steps,
                                        const View<Touch>* touches, Loop** loop) {
  const auto work = [&] {
    *loop = new Loop(*static_cast<LoopSetting*>(setting->data), steps->begin(), touches->begin());
  };
  return guarded(nullptr, work, setting, steps, touches);
}

ALLOTRACE_EXPORT void allotrace_loop_delete(Loop* loop) { delete loop; }

// A handle of 0 ends the stream.
ALLOTRACE_EXPORT int allotrace_loop_set_stream(Loop* loop, int32_t id, Handle handle) {
  return guarded(nullptr, [&] { handle ? void(loop->streams[id] = handle) : void(loop->streams.erase(id)); });
}

// Stops before the first step that is not ours, or at one that fails. Returns CUDA's result, or a negative one with
// the allocator's words in `message`.
ALLOTRACE_EXPORT int allotrace_loop_run(Loop* loop, int64_t start, int64_t stop, char* message, size_t size) {
  try {
    loop->run(start, stop);
    return 0;
  } catch (const Refused& refused) {
    return refused.result;
  } catch (const std::exception& error) {
    std::snprintf(message, size, "%s", error.what());
    return dynamic_cast<const std::bad_alloc*>(&error) ? kOutOfMemory : kAllocatorFailed;
  }
}

}  // namespace allotrace::replay
