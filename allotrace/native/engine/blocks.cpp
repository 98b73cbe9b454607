// The first pass: every block's life, and the block behind every address.
#include "tables.hpp"

#include <algorithm>
#include <array>

#include "address_map.hpp"

namespace allotrace {
namespace {

constexpr int kDepths = 4;  // CUDA's own blocks, and pools three deep
constexpr uint64_t kPoolAlignment = 256;

class BlockPass {
 public:
  explicit BlockPass(const Columns& events) : e_(events) {}

  // Starts from the blocks that the rows before the first new one left.
  void resume(const View<Block>& blocks, const View<Extent>& extents) {
    blocks_.assign(blocks.begin(), blocks.end());
    for (const Extent& extent : extents) {
      maps_.at(extent.depth).assign(extent.start, extent.end, extent.block, [](BlockId) {});
      deepest_ = std::max<int>(deepest_, extent.depth);
    }
  }

  void run(const View<Pointer>& pointers, Row first_new, Outputs* outputs) {
    BlockId* target = output<BlockId>(outputs, e_.count);
    BlockId* source = output<BlockId>(outputs, std::count(e_.op, e_.op + e_.count, Op::Copy));
    BlockId* pointee = output<BlockId>(outputs, pointers.count);
    std::fill_n(pointee, pointers.count, kNone);
    source += std::count(e_.op, e_.op + first_new, Op::Copy);
    blocks_.reserve(std::count(e_.op, e_.op + e_.count, Op::Alloc));
    handovers_.reserve(2 * blocks_.capacity());
    int64_t next = 0;
    while (next < pointers.count && pointers[next].row < first_new) ++next;
    for (Row row = first_new; row < e_.count; ++row) {
      target[row] = step(row);
      if (e_.op[row] == Op::Copy) *source++ = holder(e_.source[row], e_.size[row]);
      for (; next < pointers.count && pointers[next].row <= row; ++next) {
        pointee[next] = innermost(pointers[next].address);
      }
    }
    output(outputs, blocks_);
    output(outputs, handovers_);
    std::vector<Extent> extents;
    for (uint8_t depth = 0; depth <= deepest_; ++depth) {
      maps_[depth].each_range(
          [&](uint64_t start, uint64_t end, BlockId id) { extents.push_back({start, end, id, depth}); });
    }
    output(outputs, extents);
  }

 private:
  BlockId step(Row row) {
    switch (e_.op[row]) {
      case Op::Alloc:
        return e_.succeeded(row) ? allocate(row) : kNone;
      case Op::Free:
        return free(row);
      case Op::Reclaim:
        return reclaim(row);
      case Op::DeviceReset:
        if (e_.succeeded(row)) reset(row);
        return kNone;
      case Op::Share:
        return maps_[0].at(e_.address[row]);
      case Op::Virtual:  // the addresses are given up or reserved anew
        each_slab(row, [&](BlockId slab) { blocks_[slab].awaits_remap = false; });
        return kNone;
      case Op::Copy:
      case Op::Memset:
        return holder(e_.address[row], e_.size[row]);
      case Op::Prefetch:
      case Op::Advise:
      case Op::Reached:
      case Op::HostRead:
      case Op::HostWrite:
      case Op::HostFree:
      case Op::PageFault:
      case Op::Migration:
      case Op::WriteValue:
      case Op::WaitValue:
        return innermost(e_.address[row]);
      default:
        return kNone;
    }
  }

  bool is_live(BlockId block) const { return block != kNone && blocks_[block].free == kNone; }
  int16_t pool_of(BlockId block) const { return e_.pool[blocks_[block].alloc]; }
  uint64_t start_of(BlockId block) const { return e_.address[blocks_[block].alloc]; }

  BlockId innermost(uint64_t address) const {
    for (int depth = deepest_; depth >= 0; --depth) {
      if (BlockId block = maps_[depth].at(address); block != kNone) return block;
    }
    return kNone;
  }

  // A program may unmap a pool's slab under its live blocks, and map the same addresses again later.
  bool is_programs_unmap(Row row) const { return e_.has(row, flag::Virtual) && !e_.within[row] && !e_.pool[row]; }

  template <class Visit>
  void each_slab(Row row, Visit visit) const {
    if (e_.address[row] && e_.size[row]) maps_[0].each(e_.address[row], end_of(e_.address[row], e_.size[row]), visit);
  }

  // Such a program saves and restores the slab whole, which is no overrun of its first block.
  BlockId holder(uint64_t address, uint64_t size) const {
    const BlockId block = innermost(address);
    if (block == kNone || (is_live(block) && address - start_of(block) + size <= e_.size[blocks_[block].alloc]))
      return block;
    const BlockId slab = maps_[0].at(address);
    if (!is_live(slab) || !e_.has(blocks_[slab].alloc, flag::Virtual)) return block;
    return start_of(slab) == address && e_.size[blocks_[slab].alloc] == size ? slab : block;
  }

  BlockId allocate(Row row) {
    const BlockId id = blocks_.size();
    Block& block = blocks_.emplace_back();
    block.alloc = row;
    const uint64_t start = e_.address[row];
    uint64_t end = end_of(start, e_.size[row]);
    if (!start || start == end) {
      // An empty block cannot be told from another, so its life ends where it begins.
      block.free = block.reclaim = row;
      return id;
    }
    // A pool's padding belongs to the block, so an address there is not taken for an earlier tenant's.
    const uint64_t padded = start % kPoolAlignment ? end : end_of(end, -end % kPoolAlignment);
    if (e_.pool[row]) {
      end = padded;
      place_in_slab(block, start);
    }
    if (block.depth == 0) {
      maps_[0].assign(start, end, id, [&](BlockId old) {
        close(old, row);
        if (e_.has(row, flag::Virtual) && blocks_[old].awaits_remap) blocks_[id].has_children = true;
      });
      // Pool blocks above it are stale, unless the pool has mapped more memory under a range it already uses.
      if (e_.has(row, flag::Virtual)) return id;
    } else {
      maps_[block.depth].assign(start, end, id, [&](BlockId old) {
        close(old, row);  // its free was never seen
        handovers_.push_back({id, old});
      });
    }
    for (int depth = block.depth + 1; depth <= deepest_; ++depth) {
      maps_[depth].assign(start, padded, kNone, [&](BlockId old) { close(old, row); });
    }
    return id;
  }

  void place_in_slab(Block& block, uint64_t start) {
    if (BlockId slab = maps_[0].at(start); is_live(slab)) block.parent = slab;
    for (block.depth = 1; block.depth < kDepths - 1; ++block.depth) {
      BlockId outer = maps_[block.depth].at(start);
      if (!is_live(outer) || pool_of(outer) == e_.pool[block.alloc]) break;
      block.parent = outer;
    }
    if (block.parent != kNone) blocks_[block.parent].has_children = true;
    deepest_ = std::max<int>(deepest_, block.depth);
  }

  // The block that a free names: the one from the same pool, or else the nearest thing to it.
  BlockId named_by(Row row) const {
    const uint64_t address = e_.address[row];
    if (e_.pool[row]) {
      for (int depth = deepest_; depth > 0; --depth) {
        BlockId block = maps_[depth].at(address);
        if (block != kNone && pool_of(block) == e_.pool[row]) return block;
      }
      return innermost(address);
    }
    // Given a pool's block by the program, CUDA either fails or frees the slab under the pool's feet.
    BlockId inner = innermost(address);
    return !e_.within[row] && is_live(inner) ? inner : maps_[0].at(address);
  }

  BlockId free(Row row) {
    const BlockId block = named_by(row);
    if (e_.result[row] > 0) return block;
    if (e_.has(row, flag::Virtual)) {
      each_slab(row, [&](BlockId mapping) { release(mapping, row); });
      return maps_[0].at(e_.address[row]);
    }
    const BlockId freed = e_.pool[row] ? block : maps_[0].at(e_.address[row]);
    if (is_live(freed) && start_of(freed) == e_.address[row] && (blocks_[freed].depth || !e_.pool[row])) {
      release(freed, row);
    }
    return block;
  }

  void release(BlockId id, Row row) {
    if (!is_live(id)) return;
    close(id, row);
    Block& block = blocks_[id];
    block.freed_by_call = true;
    if (e_.has(row, flag::Deferred)) block.reclaim = kNone;
    if (!block.has_children) return;
    if (is_programs_unmap(row)) return void(block.awaits_remap = true);
    const uint64_t start = start_of(id), end = end_of(start, e_.size[block.alloc]);
    for (int depth = block.depth + 1; depth <= deepest_; ++depth) {
      maps_[depth].each(start, end, [&](BlockId child) { close(child, row); });
    }
  }

  void close(BlockId id, Row row) {
    if (is_live(id)) blocks_[id].free = blocks_[id].reclaim = row;
  }

  BlockId reclaim(Row row) {
    BlockId id = named_by(row);
    if (id != kNone && !is_live(id) && blocks_[id].reclaim == kNone) blocks_[id].reclaim = row;
    return id;
  }

  void reset(Row row) {
    std::vector<BlockId> lost;
    maps_[0].each(0, UINT64_MAX, [&](BlockId id) {
      const Row alloc = blocks_[id].alloc;
      if (is_live(id) && e_.device[alloc] == e_.device[row] && !e_.has(alloc, flag::Async | flag::Virtual)) {
        lost.push_back(id);
      }
    });
    for (BlockId id : lost) {
      release(id, row);
      blocks_[id].freed_by_call = false;
    }
  }

  const Columns& e_;
  std::array<AddressMap, kDepths> maps_;
  int deepest_ = 0;
  std::vector<Block> blocks_;
  std::vector<Handover> handovers_;
};

}  // namespace

ALLOTRACE_EXPORT int allotrace_blocks(const Columns* events, const View<Pointer>* pointers, Row first_new,
                                      const View<Block>* blocks, const View<Extent>* extents, Outputs* outputs) {
  const auto work = [&] {
    BlockPass pass(*events);
    pass.resume(*blocks, *extents);
    pass.run(*pointers, first_new, outputs);
  };
  return guarded(outputs, work, events, pointers, blocks, extents);
}

}  // namespace allotrace
