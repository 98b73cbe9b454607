// Lays out the memory of a watched launch, and chooses how fine its bitmaps can be.
#include <algorithm>
#include <cstring>
#include <utility>

#include "watch.hpp"

namespace allotrace::kernels {
namespace {

constexpr uint32_t kStraySlots = 512, kGraphStraySlots = 4096;

uint64_t padded(uint64_t bytes) { return (bytes + 15) & ~uint64_t{15}; }

// With at least one bit to spare, and in whole units of 16 bytes.
uint64_t cells_for(const Block& block, uint8_t shift) {
  return (((block.end - block.start - 1) >> shift) + 1) / 64 * 2 + 2;
}

uint8_t shift_for(const Block& block, uint64_t most_cells) {
  uint8_t shift = 0;
  while (cells_for(block, shift) > most_cells && shift < 31) ++shift;
  return shift;
}

// The largest blocks are made coarser first.
uint64_t most_cells_of_a_block(const std::vector<Node>& nodes, uint64_t room) {
  for (uint64_t most = room; most > 2; most /= 2) {
    uint64_t cells = 0;
    for (const Node& node : nodes) {
      for (const Block& block : node.given) cells += cells_for(block, shift_for(block, most));
    }
    if (cells <= room) return most;
  }
  return 2;
}

// An overrun from one of these blocks lands in the other, so only what each instruction touches can show it.
bool has_given_neighbour(const std::vector<Block>& given, size_t i) {
  return (i && given[i - 1].end == given[i].start) || (i + 1 < given.size() && given[i].end == given[i + 1].start);
}

bool is_tried_in_turn(const Sizes& sizes) { return sizes.watches == 1 && sizes.parts && sizes.parts <= kFewParts; }

template <class Item>
Item* take(char*& next, uint64_t count) {
  return reinterpret_cast<Item*>(std::exchange(next, next + padded(count * sizeof(Item))));
}

static_assert(kScratchBytes / 16 <= 1 << (32 - head::CellsShift));

}  // namespace

Sizes sizes_for(const std::vector<Node>& nodes, size_t bounds) {
  Sizes sizes{1, 0, uint32_t(bounds), nodes[0].handle ? kGraphStraySlots : kStraySlots};
  uint64_t lowest = UINT64_MAX, highest = 0;
  for (const Node& node : nodes) {
    sizes.parts += node.given.size();
    lowest = std::min(lowest, node.grid_id), highest = std::max(highest, node.grid_id);
  }
  while (nodes[0].handle && sizes.watches <= std::clamp<uint64_t>(highest - lowest, 1, 1 << 20)) sizes.watches *= 2;
  sizes.at_watches = sizeof(Run) + bounds * sizeof(uint64_t);
  sizes.at_parts = sizes.at_watches + sizes.watches * sizeof(Watch);
  sizes.plan = sizes.at_parts + sizes.parts * sizeof(Part);
  const uint64_t results = sizes.parts * sizeof(Seen) + sizes.stray_slots * sizeof(Stray);
  sizes.on_host = sizes.plan + sizeof(Answer) + results;
  sizes.on_device = sizes.plan + sizeof(Counters) + results + padded(bounds + 1);
  return sizes;
}

void write_plan(Watched& watched, const std::vector<uint64_t>& bounds, char* host_on_device, char* scratch,
                uint64_t* hints) {
  const Sizes& sizes = watched.sizes;
  Run& run = watched.run;
  run.plan_on_host = host_on_device, run.plan = scratch, run.hints = hints;
  run.part_count = sizes.parts, run.bound_count = sizes.bounds, run.stray_slots = sizes.stray_slots;
  run.bounds = reinterpret_cast<uint64_t*>(scratch + sizeof(Run));
  run.parts = reinterpret_cast<Part*>(scratch + sizes.at_parts);
  run.parts_on_host = reinterpret_cast<Part*>(host_on_device + sizes.at_parts);
  char* next = scratch + sizes.plan;
  run.counters = take<Counters>(next, 1);
  run.seen = take<Seen>(next, sizes.parts);
  run.strays = take<Stray>(next, sizes.stray_slots);
  run.pointed_at = take<uint8_t>(next, sizes.bounds + 1);
  run.cells = take<Cell>(next, 0);
  next = host_on_device + sizes.plan;
  run.answer = take<Answer>(next, 1);
  run.seen_on_host = take<Seen>(next, sizes.parts);
  run.strays_on_host = take<Stray>(next, 0);

  const uint64_t most = most_cells_of_a_block(*watched.nodes, (kScratchBytes - sizes.on_device) / sizeof(Cell));
  auto* const parts = reinterpret_cast<Part*>(watched.host + sizes.at_parts);
  auto* const watches = reinterpret_cast<Watch*>(watched.host + sizes.at_watches);
  std::fill_n(watches, sizes.watches, Watch{nullptr, 0, 0, 0, nullptr, nullptr, UINT64_MAX});
  uint32_t part = 0;
  for (const Node& node : *watched.nodes) {
    const bool is_own = node.kernel->history.is_own;
    const uint16_t index = watched.launched.size();
    watched.launched.emplace_back().first_part = part;
    watches[node.grid_id % sizes.watches] = {run.parts + part, uint32_t(node.given.size()), index,       is_own,
                                             run.seen + part,  static_cast<Run*>(run.plan), node.grid_id};
    for (size_t i = 0; i < node.given.size(); ++i, ++part) {
      const Block& block = node.given[i];
      const uint8_t shift = shift_for(block, most);
      Cell* const cells = run.cells + run.cell_count;
      const uint32_t distance = (reinterpret_cast<char*>(cells) - (scratch + sizes.at_watches)) / 16;
      const bool has_next = i + 1 < node.given.size() && is_tried_in_turn(sizes);
      const uint32_t bits =
          shift | has_next * head::HasNext | is_own * head::MayHoldPointers | distance << head::CellsShift;
      const Head head{block.start, uint32_t(std::min<uint64_t>(block.end - block.start, kLargestHead)), bits};
      parts[part] = {head, block.end, cells, 0, block.number % kHints, is_own && has_given_neighbour(node.given, i)};
      run.cell_count += cells_for(block, shift);
    }
  }
  const uint64_t table = reinterpret_cast<uint64_t>(scratch + sizes.at_watches);
  watched.data = table | uint64_t{sizes.watches - 1} << kMaskShift | (is_tried_in_turn(sizes) ? kPartsFollow : 0);
  run.zeroed_bytes = sizes.on_device - sizes.plan + padded(run.cell_count * sizeof(Cell));
  std::memcpy(watched.host, &run, sizeof run);
  std::copy(bounds.begin(), bounds.end(), reinterpret_cast<uint64_t*>(watched.host + sizeof(Run)));
  std::memset(watched.host + sizes.plan, 0, sizeof(Answer));
}

}  // namespace allotrace::kernels
