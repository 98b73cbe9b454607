// Learns what a kernel wrote, by sampling its arguments' blocks on its own stream just before and just after it.
// Copies, memsets and graphs are only counted in and out, so that their writes are not put down to a kernel.
#include <algorithm>
#include <utility>

#include "parts.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace::deep {
namespace {

constexpr uint32_t kMinDenseSamples = 8;  // fewer changed samples say nothing of the words between them

uint8_t add_key(Watch& watch, uint16_t key) {
  const uint16_t* found = std::find(watch.keys, watch.keys + watch.key_count, key);
  if (found != watch.keys + watch.key_count) return found - watch.keys;
  if (watch.key_count >= kMaxKeys - 1 && key != kAnyBlockKey) return add_key(watch, kAnyBlockKey);
  watch.keys[watch.key_count] = key;
  return watch.key_count++;
}

uint8_t add_block(Watch& watch, const Block& block) {
  return add_key(watch, 1 + mix(0, block.start) % (kCounters - 1));
}

void add_argument(Watch& watch, const Thread& thread, const Event& launch, const PointerWord& pointer,
                  const Block& block) {
  const uint8_t key = add_block(watch, block);
  // A word deep in a struct may be stale, and another stream may unmap its block while we read it.
  const bool stays_mapped =
      block.is_freed_synchronously || block.stream == launch.stream || pointer.parameter_size == 8;
  const auto* start = reinterpret_cast<const uint32_t*>(pointer.address & -4);
  const uint64_t words = (block.end - (pointer.address & -4)) / 4;
  const uint32_t** const end = watch.starts + watch.target_count;
  if (!stays_mapped || !block.is_usable || block.is_slab || block.device != thread.device || !words) return;
  if (watch.target_count == kMaxTargets || watch.keys[key] == kAnyBlockKey ||
      std::find(watch.starts, end, start) != end)
    return;
  watch.key_of[watch.target_count] = key;
  watch.words[watch.target_count] = words;
  watch.starts[watch.target_count++] = start;
}

void report(Thread& thread, const Watch& watch, int64_t time, const Answer& answer) {
  for (uint32_t t = 0; t < watch.target_count; ++t) {
    const Change& change = answer.changes[t];
    if (!change.count) continue;
    const uint64_t words = change.last - change.first + 1;
    const bool is_range = change.is_dense && (change.count >= kMinDenseSamples || watch.words[t] <= kSamples);
    const auto address = reinterpret_cast<uint64_t>(watch.starts[t] + change.first);
    write_observation(thread, Op::Wrote, time, address, is_range ? 4 * words : 0, change.bytes);
  }
}

}  // namespace

void begin_watch(Thread& thread, const OpenCall& call, OpenWatch& open) {
  Watch& watch = open.watch = {};
  {
    const Lock lock(Recorder::get().mutex());
    const auto on_device = [&](uint64_t address) {
      const Block* block = state<Blocks>(lock).find(address);
      return block && block->memory == Memory::Device ? block : nullptr;
    };
    for (size_t i = 0; i < call.count; ++i) {
      const Event& work = call.events[i];
      if (work.op == Op::GraphLaunch || work.flags & flag::Truncated) add_key(watch, kAnyBlockKey);
      if (const Block* block = work.op == Op::Copy || work.op == Op::Memset ? on_device(work.address) : nullptr) {
        add_block(watch, *block);
      }
      for (const PointerWord& pointer : work.pointers) {
        if (const Block* block = on_device(pointer.address)) add_argument(watch, thread, work, pointer, *block);
      }
    }
  }
  Device* device = watch.key_count ? Device::current() : nullptr;
  if (!device) return;
  open.slot = watch.target_count ? device->take_slot(thread) : Device::Slot{};
  open.stream = static_cast<CUstream>(call.events[0].stream_handle);
  watch.counters = device->counters, watch.scratch = open.slot.scratch, watch.answer = open.slot.answer;
  if (!watch.scratch) watch.target_count = 0;
  device->launch(Device::BeforeWork, 1, open.stream, watch) ? void(open.device = device) : device->give_back(open.slot);
}

void end_watch(Thread& thread, const Event& work, OpenWatch& open, bool succeeded) {
  Device* device = std::exchange(open.device, nullptr);
  // If our launch fails the context is dead, and the slot is of no more use.
  if (!device || !device->launch(Device::AfterWork, 1, open.stream, open.watch) || !open.watch.scratch) return;
  device->await(open.slot, thread.epoch,
                [watch = open.watch, time = work.time, succeeded](Thread& reader, const Answer& answer) {
                  if (succeeded) report(reader, watch, time, answer);
                });
}

}  // namespace allotrace::deep
