// What is done before each access of a watched kernel.
#pragma once

#include "primitives.hpp"

namespace allotrace::kernels {

constexpr uint32_t kAllBytes = UINT32_MAX;
constexpr uint32_t kMaxProbes = 64;
constexpr uint32_t kMaxSpins = 1000;

struct Touch {
  uint64_t address;
  uint32_t size, pc;
  Kind kind;
};

ALLOTRACE_DEVICE Witness witness_of(const Touch& touch, uint64_t offset) {
  return {offset, thread_index(), touch.size < 256 ? touch.size : 256, 1, touch.pc, cta_index()};
}

ALLOTRACE_DEVICE uint32_t region_of(const Run& run, uint64_t address) {
  return rank(run.bound_count, address, [&](uint32_t i) { return run.bounds[i]; });
}

// The access lies inside a live block, so what it is about to load can be loaded here.
ALLOTRACE_DEVICE void look_for_pointers(const Run& run, const Touch& touch) {
  if (touch.size < 8 || touch.size > 32 || touch.address % 8 || !run.bound_count) return;
#pragma unroll 1
  for (uint32_t i = 0; i < touch.size / 8; ++i) {
    const uint64_t word = fresh(reinterpret_cast<const uint64_t*>(touch.address) + i);
    if (word >> 32 && !(word >> 48)) run.pointed_at[region_of(run, word)] = 1;
  }
}

// Gaps have half of the slots to themselves, so that a kernel that visits many blocks cannot crowd out a bug.
ALLOTRACE_DEVICE void add_stray(const Watch& watch, const Touch& touch, uint32_t region, bool is_part) {
  const Run& run = *watch.run;
  const bool is_gap = !is_part && region % 2 == 0;
  const uint64_t instruction = is_gap || is_part ? touch.pc >> 4 & 0xffffff : 0;
  const uint64_t key = uint64_t{2u + is_part} << 62 | uint64_t{watch.node} << 46 | uint64_t{region} << 26 |
                       uint64_t{touch.kind} << 24 | instruction;
  const uint32_t half = run.stray_slots / 2, hash = key * 0x9E3779B97F4A7C15 >> 40;
#pragma unroll 1
  for (uint32_t probe = 0; probe < kMaxProbes; ++probe) {
    Stray& stray = run.strays[is_gap * half + ((hash + probe) & (half - 1))];
    uint64_t found = fresh(&stray.key);
    if (!found && !(found = claim(&stray.key, key))) {
      const auto describe = [&](Stray& to) {
        to.address = touch.address, to.region = region, to.node = watch.node, to.kind = touch.kind;
        to.is_part = is_part;
        store(&to.witness, witness_of(touch, 0));
      };
      describe(stray);
      if (const uint32_t early = is_gap ? add(&run.counters->early_strays, 1u) : kEarlyStrays; early < kEarlyStrays) {
        describe(run.answer->early[early]);
        run.answer->early[early].is_pointed_at = fresh(run.pointed_at + region);
        fence();
        run.answer->early[early].is_set = 1;
        fence();
      }
      *static_cast<volatile uint32_t*>(&stray.is_set) = 1;
    } else if (found != key) {
      continue;
    }
    if (~touch.address > fresh(&stray.low)) raise(&stray.low, ~touch.address);
    if (touch.address + touch.size > fresh(&stray.high)) raise(&stray.high, touch.address + touch.size);
    // This thread's fault would end the one that is still telling the host.
#pragma unroll 1
    for (uint32_t spin = 0; is_gap && spin < kMaxSpins && !fresh(&stray.is_set); ++spin) continue;
    return;
  }
  run.counters->has_overflowed = 1;
}

ALLOTRACE_DEVICE void mark(Part& part, Seen& seen, const Touch& touch, uint32_t used, bool reads) {
  const uint32_t bits = part.head.bits, shift = bits & head::Shift;
  const uint64_t offset = touch.address - part.head.start, end = offset + touch.size;
  const uint32_t first = offset >> shift, last = (end - 1) >> shift;
  const bool is_rough = (offset | (touch.address + touch.size == part.end ? 0 : end)) & ((1ull << shift) - 1);
  if (!seen.witnesses[touch.kind].is_set) store(seen.witnesses + touch.kind, witness_of(touch, offset));
  if (reads && first <= part.probe && part.probe <= last) store(&seen.probed, witness_of(touch, offset));
  if (is_rough && !seen.is_rough) seen.is_rough = 1;
  // If another thread's bits are lost here, it only takes this way once more.
  const uint32_t opened = bits | head::Open << touch.kind | (is_rough ? head::Rough : 0);
  if (!part.by_instruction && opened != bits) part.head.bits = opened;
  if (shift) used = kAllBytes;
#pragma unroll 1
  for (uint32_t bit = first; bit <= last; bit = (bit | 31) + 1, used = kAllBytes) {
    Cell* const cell = part.cells + bit / 32;
    const uint32_t mask = used << bit % 32 & kAllBytes >> (bit / 32 == last / 32 ? 31 - last % 32 : 0);
    if (reads) set_bits(&cell->read, untouched(cell, mask));
    if (touch.kind != Read) set_bits(&cell->written, mask);
  }
}

// The index of the last part that starts at or below the address, or UINT32_MAX.
ALLOTRACE_DEVICE uint32_t part_below(const Watch& watch, uint64_t address) {
  return rank(watch.count, address, [&](uint32_t i) { return watch.parts[i].head.start; }) - 1;
}

ALLOTRACE_DEVICE uint64_t table_in(uint64_t data) { return data & ((uint64_t{1} << kMaskShift) - 1) & ~kPartsFollow; }

// Null for a graph's kernel that is not watched.
ALLOTRACE_DEVICE const Watch* watch_in(uint64_t data) {
  const auto* table = reinterpret_cast<const Watch*>(table_in(data));
  if (!(data >> kMaskShift)) return table;
  const Watch* watch = table + (grid_id() & data >> kMaskShift);
  return watch->grid_id == grid_id() ? watch : nullptr;
}

// `used` has a bit for each byte of a load that the kernel goes on to use. An exchange may use none.
ALLOTRACE_RARE void on_any_access(uint64_t data, uint64_t address, uint32_t size, uint32_t pc, Kind kind,
                                  uint32_t used) {
  const Watch* const found = watch_in(data);
  const bool reads = kind != Write && used;
  if (!found || (kind == Read && !used)) return;
  const Watch& watch = *found;
  if (!used) used = kAllBytes;
  if (used != kAllBytes) {
    const uint32_t skipped = lowest_bit(used);
    address += skipped, size = bit_width(used) - skipped, used >>= skipped;
  }
  Touch touch{address, size, pc, kind};
#pragma unroll 1
  for (uint32_t left = size; left; touch.address += touch.size, left -= touch.size, used = kAllBytes) {
    const uint32_t index = part_below(watch, touch.address);
    const bool is_part = index != UINT32_MAX && touch.address < watch.parts[index].end;
    const uint32_t region = is_part ? index : region_of(*watch.run, touch.address);
    const bool is_live = is_part || region % 2;
    const uint64_t end = is_part ? watch.parts[index].end : is_live ? watch.run->bounds[region] : touch.address + left;
    touch.size = end - touch.address < left ? end - touch.address : left;
    if (is_part) mark(watch.parts[index], watch.seen[index], touch, used, reads);
    if (!is_part || watch.parts[index].by_instruction) add_stray(watch, touch, region, is_part);
    if (is_live && kind != Write && watch.looks_for_pointers) look_for_pointers(*watch.run, touch);
    // An atomic on one or two bytes is made on their whole word.
    if (kind == Atomic && size <= 4) return;
  }
}

// An access of up to 32 bytes in one register: its size, its Kind, and above them the bytes that a load does not use.
struct Packed {
  uint32_t word;
  ALLOTRACE_MEMBER uint32_t size() const { return word & 63; }
  ALLOTRACE_MEMBER Kind kind() const { return Kind(word >> 6 & 3); }
  ALLOTRACE_MEMBER uint32_t unused() const { return word >> 8; }
};

// The short way, which only sets bits. False if the access is not in that block, or has more to record.
ALLOTRACE_DEVICE bool on_common_access(uint64_t table, const Head& block, uint64_t address, Packed access) {
  const uint32_t offset = address - block.start, shift = block.bits & head::Shift, size = access.size();
  const uint32_t needed = head::Open << access.kind() | ((offset | size) & ((1u << shift) - 1) ? head::Rough : 0);
  const uint32_t refused = access.kind() == Write ? 0 : head::HasProbe | (size >= 8 ? head::MayHoldPointers : 0);
  const bool is_allowed = (address - block.start < block.size) & (size <= block.size - offset) &
                          ((block.bits & (needed | refused)) == needed);
  const bool is_last = offset + size == block.size;
  const uint32_t first = offset >> shift, more = ((offset + size - 1) >> shift) - first;
  const uint32_t mask = settled(is_allowed & (first % 32 + more < 32) ? ((2u << more % 32) - 1) << first % 32 : 0);
  Cell* const cell = reinterpret_cast<Cell*>(table + settled((block.bits >> head::CellsShift) * 16 + first / 32 * 8));
  const uint32_t first_read = untouched(cell, access.kind() == Write ? 0 : mask);
  const bool is_done = (mask != 0) & !(is_last & (first_read != 0));
  set_bits(&cell->read, is_done ? first_read : 0);
  set_bits(&cell->written, is_done & (access.kind() != Read) ? mask : 0);
  return is_done;
}

ALLOTRACE_RARE void on_access_with_search(uint64_t data, uint32_t pc, Packed access, uint64_t address) {
  const Watch* const watch = data ? watch_in(data) : nullptr;
  if (!watch) return;
  const uint32_t index = access.unused() ? UINT32_MAX : part_below(*watch, address);
  if (index == UINT32_MAX || !on_common_access(table_in(data), watch->parts[index].head, address, access)) {
    const uint32_t used = access.unused() ? ~access.unused() & ((1u << access.size()) - 1) : kAllBytes;
    on_any_access(data, address, access.size(), pc, access.kind(), used);
  }
}

// A patch's time goes to the registers that it saves, so this keeps few. `unused` has a bit for each byte of a load
// that the kernel does not go on to use; an exchange may use none.
ALLOTRACE_DEVICE void on_access(uint64_t data, uint64_t address, uint32_t size, uint32_t pc, Kind kind,
                                uint32_t unused = 0) {
  const Packed access{settled(size | kind << 6 | (size <= 16 ? unused & ((1u << size) - 1) : 0) << 8)};
  Head block{};
  if (data & kPartsFollow && !access.unused()) {
    uint32_t at = sizeof(Watch) - kPartsFollow;
#pragma unroll 1
    do {
      block = head_at(data + at), at += sizeof(Part);
    } while ((address - block.start >= block.size) & bool(block.bits & head::HasNext));
  }
  if (!on_common_access(data - kPartsFollow, block, address, access)) on_access_with_search(data, pc, access, address);
}

}  // namespace allotrace::kernels
