// Fills fresh blocks with poison, and looks for it in what a copy reads.
//
// The fill must never land after the program's own first write. Where it cannot be finished before the allocation
// returns, it goes on the block's stream, and any other stream that is given the block waits for it.
#include <algorithm>

#include "parts.hpp"

namespace allotrace::deep {
namespace {

constexpr uint64_t kLargestSlab = 1 << 30;  // a larger one is filled block by block
constexpr uint64_t kShortestGap = 2;        // words; real data holds one word of poison once in 16 GiB

void fill_on_stream(Device& device, const Event& allocation, const Block& block) {
  const Driver& d = driver();
  const auto stream = static_cast<CUstream>(allocation.stream_handle);
  if (!is_outside_capture(stream)) return;
  // CUDA's own stream-ordered block may not be used anywhere before this point on its stream.
  const bool is_ordered = !allocation.pool;
  const bool was_idle = !is_ordered && d.cuStreamQuery(stream) == CUDA_SUCCESS;
  if (d.cuMemsetD32Async(block.start, kPoison, (block.end - block.start) / 4, stream) || is_ordered) return;
  if (was_idle) return void(d.cuStreamSynchronize(stream));
  const CUevent event = device.event_of(allocation.stream);
  d.cuEventRecord(event, stream);
  const Lock lock(Recorder::get().mutex());
  if (Block* live = state<Blocks>(lock).find(block.start)) live->poisoned = event;
}

uint64_t address_of(const Scan& scan, uint64_t index) {
  const uint64_t row = index / scan.width;
  return reinterpret_cast<uint64_t>(scan.start + row / scan.height * scan.slice + row % scan.height * scan.pitch +
                                    index % scan.width);
}

void report(Thread& thread, const Scan& scan, int64_t time, const Edges& edges) {
  const uint32_t* fits = std::find_if(edges.counts, edges.counts + kWindows, [](uint32_t n) { return n <= kMaxEdges; });
  if (fits == edges.counts + kWindows) return;
  const uint64_t* found = edges.at[fits - edges.counts];
  std::vector<uint64_t> at(found, found + *fits);
  std::sort(at.begin(), at.end());
  for (size_t i = 0; i + 1 < at.size(); i += 2) {
    if (at[i + 1] - at[i] < std::min(kShortestGap, scan.count)) continue;
    const uint64_t start = address_of(scan, at[i]);
    write_observation(thread, Op::Unwritten, time, start, address_of(scan, at[i + 1] - 1) + 4 - start);
  }
}

}  // namespace

void poison(Thread& thread, const Event& allocation, const Block& block) {
  const uint64_t words = (block.end - block.start) / 4;
  // A graph's pool hands out blocks that already hold results.
  if (!words || block.start % 4 || !block.is_usable || allocation.flags & flag::GraphPool) return;
  if (block.is_slab && words * 4 > kLargestSlab) return;
  if (block.memory == Memory::Pinned && allocation.stream == kNone) {
    std::fill_n(reinterpret_cast<uint32_t*>(block.start), words, kPoison);
  } else if (Device* device = Device::current();
             device && block.memory == Memory::Device && block.device == thread.device) {
    if (allocation.stream != kNone) return fill_on_stream(*device, allocation, block);
    if (allocation.pool) return;  // without its stream, we cannot tell when the previous owner's work is done
    driver().cuMemsetD32Async(block.start, kPoison, words, device->own_stream);
    driver().cuStreamSynchronize(device->own_stream);
  }
}

void wait_for_poison(const Event& use, uint64_t address) {
  const std::optional<Block> block = block_at(address);
  if (!block || !block->poisoned || block->stream == use.stream) return;
  const auto stream = static_cast<CUstream>(use.stream_handle);
  // A capture may not wait for an event outside it, and its graph may be launched anywhere.
  if (use.stream != kNone && is_outside_capture(stream)) {
    driver().cuStreamWaitEvent(stream, block->poisoned, 0);
  } else {
    driver().cuEventSynchronize(block->poisoned);
  }
}

void look_for_poison(Thread& thread, const Event& copy) {
  const std::optional<Block> block = block_at(copy.source);
  if (!block || block->is_slab || !block->is_usable) return;
  // These two read their source during the call, and the host may change it as soon as that returns.
  if (copy.flags & flag::EagerSource || (is_host(copy.memory) && is_host(copy.source_memory))) return;
  if (block->memory != Memory::Pinned && (block->memory != Memory::Device || block->device != thread.device)) return;
  const Shape shape = copy.shape.value_or(Shape{int64_t(copy.size), 1, 1});
  if (copy.source % 4 || shape.source_pitch % 4 || shape.source_slice % 4 || shape.width < 4 || !copy.size) return;
  const long double extent = (shape.depth - 1.0L) * shape.source_slice + (shape.height - 1.0L) * shape.source_pitch;
  const bool is_wild = std::min({shape.height, shape.depth, shape.source_pitch, shape.source_slice}) < 0;
  if (is_wild || extent + shape.width > block->end - copy.source || copy.size > block->end - copy.source) return;

  Device* device = Device::current();
  const Device::Slot slot = device ? device->take_slot(thread) : Device::Slot{};
  if (!slot.scratch) return;
  const uint64_t width = shape.width / 4;
  Scan scan{slot.scratch,
            slot.answer,
            reinterpret_cast<const uint32_t*>(copy.source),
            width * shape.height * shape.depth,
            width,
            uint64_t(shape.height),
            uint64_t(shape.source_pitch / 4),
            uint64_t(shape.source_slice / 4)};
  const auto stream = static_cast<CUstream>(copy.stream_handle);
  const unsigned blocks = std::min<uint64_t>(scan.count / (4 * kSamples) + 1, 1024);
  if (!device->launch(Device::FindPoison, blocks, stream, scan) ||
      !device->launch(Device::ReportPoison, 1, stream, scan)) {
    return device->give_back(slot);
  }
  device->await(slot, thread.epoch, [scan, time = copy.time](Thread& reader, const Answer& answer) {
    report(reader, scan, time, answer.edges);
  });
}

}  // namespace allotrace::deep
