#include "blocks.hpp"

namespace allotrace::deep {
namespace {

template <class Level>
auto first_ending_after(Level& level, uint64_t address) {
  auto it = level.upper_bound(address);
  return it != level.begin() && std::prev(it)->second.end > address ? std::prev(it) : it;
}

}  // namespace

void Blocks::add(const Block& block, bool in_pool) {
  if (block.start == block.end) return;
  auto& level = levels_[in_pool];
  level.erase(first_ending_after(level, block.start), level.lower_bound(block.end));
  level[block.start] = block;
  const auto slab = first_ending_after(levels_[0], block.start);
  if (in_pool && slab != levels_[0].end() && slab->first <= block.start) slab->second.is_slab = true;
}

void Blocks::remove(uint64_t start, uint64_t size, bool in_pool) {
  auto& level = levels_[in_pool];
  const auto found = level.find(start);
  const uint64_t end = size ? end_of(start, size) : found == level.end() ? start : found->second.end;
  level.erase(level.lower_bound(start), level.lower_bound(end));
  if (!in_pool && start < end) levels_[1].erase(first_ending_after(levels_[1], start), levels_[1].lower_bound(end));
}

Block* Blocks::find(uint64_t address) {
  for (auto* level : {&levels_[1], &levels_[0]}) {
    const auto it = first_ending_after(*level, address);
    if (it != level->end() && it->first <= address) return &it->second;
  }
  return nullptr;
}

bool Blocks::has_bytes_in(uint64_t start, uint64_t end) const {
  for (const auto& level : levels_) {
    for (auto it = first_ending_after(level, start); start < end && it != level.end() && it->first < end; ++it) {
      if (!it->second.is_slab) return true;
    }
  }
  return false;
}

std::optional<Block> block_at(uint64_t address) {
  const Lock lock(Recorder::get().mutex());
  const Block* block = state<Blocks>(lock).find(address);
  return block ? std::optional(*block) : std::nullopt;
}

}  // namespace allotrace::deep
