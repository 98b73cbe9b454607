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
    if (word >> 48 || !(word >> 32)) continue;
    // A pointer to a block's end leads to no padding.
    const uint32_t region = region_of(run, word);
    if (region % 2 || !region || run.bounds[region - 1] != word) run.pointed_at[region] = 1;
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

ALLOTRACE_DEVICE void set_cell(Cell* cell, uint32_t mask, Kind kind) {
  if (const uint32_t first_read = kind == Write ? 0 : mask & ~touched_bits(cell)) set_bits(&cell->read, first_read);
  if (kind != Read) set_bits(&cell->written, mask);
}

ALLOTRACE_DEVICE void mark(Part& part, Seen& seen, const Touch& touch, uint32_t used) {
  const uint64_t offset = touch.address - part.start, end = offset + touch.size;
  const uint32_t first = offset >> part.shift, last = (end - 1) >> part.shift;
  const bool is_rough = (offset | (touch.address + touch.size == part.end ? 0 : end)) & ((1ull << part.shift) - 1);
  if (!seen.witnesses[touch.kind].is_set) store(seen.witnesses + touch.kind, witness_of(touch, offset));
  if (touch.kind != Write && first <= part.probe && part.probe <= last) store(&seen.probed, witness_of(touch, offset));
  if (is_rough && !seen.is_rough) seen.is_rough = 1;
  if (const Way way = is_rough ? Open : OpenToWholeBits; !part.by_instruction && part.ways[touch.kind] < way) {
    part.ways[touch.kind] = way;
  }
  if (part.shift) used = kAllBytes;
#pragma unroll 1
  for (uint32_t bit = first; bit <= last; bit = (bit | 31) + 1, used = kAllBytes) {
    const uint32_t mask = used << bit % 32 & kAllBytes >> (bit / 32 == last / 32 ? 31 - last % 32 : 0);
    set_cell(part.cells + bit / 32, mask, touch.kind);
  }
}

// The index of the last part that starts at or below the address, or UINT32_MAX.
ALLOTRACE_DEVICE uint32_t part_below(const Watch& watch, uint64_t address) {
  return rank(watch.count, address, [&](uint32_t i) { return watch.parts[i].start; }) - 1;
}

ALLOTRACE_RARE void on_any_access(const Watch& watch, uint64_t address, uint32_t size, uint32_t pc, Kind kind,
                                  uint32_t used) {
  if (!used) return;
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
    if (is_part) mark(watch.parts[index], watch.seen[index], touch, used);
    if (!is_part || watch.parts[index].by_instruction) add_stray(watch, touch, region, is_part);
    if (is_live && kind != Write && watch.looks_for_pointers) look_for_pointers(*watch.run, touch);
    // An atomic on one or two bytes is made on their whole word.
    if (kind == Atomic && size <= 4) return;
  }
}

// Nearly every access takes this way. A patch has few registers, and must save each one that it uses.
ALLOTRACE_DEVICE bool on_common_access(const Watch& watch, uint64_t address, uint32_t size, Kind kind) {
  if (watch.looks_for_pointers && kind != Write && size >= 8) return false;
  const uint32_t index = part_below(watch, address);
  if (index == UINT32_MAX) return false;
  const Part& part = watch.parts[index];
  if (address >= part.end || part.end - address < size) return false;
  const uint64_t offset = address - part.start;
  const bool is_rough = (uint32_t(offset) | size) & ((1u << part.shift) - 1);
  if (part.ways[kind] < (is_rough ? Open : OpenToWholeBits)) return false;
  const uint32_t first = offset >> part.shift, more = uint32_t((offset + size - 1) >> part.shift) - first;
  if (first % 32 + more > 31 || part.probe - first <= more) return false;
  set_cell(part.cells + first / 32, ((2u << more) - 1) << first % 32, kind);
  return true;
}

// `used` has a bit for each byte of a load that the kernel goes on to use.
ALLOTRACE_DEVICE void on_access(const Watch& watch, uint64_t address, uint32_t size, uint32_t pc, Kind kind,
                                uint32_t used = kAllBytes) {
  if (const uint32_t all = size < 32 ? (1u << size) - 1 : kAllBytes; (used &= all) == all) used = kAllBytes;
  if (used != kAllBytes || !on_common_access(watch, address, size, kind)) {
    on_any_access(watch, address, size, pc, kind, used);
  }
}

}  // namespace allotrace::kernels
