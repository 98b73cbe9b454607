// The work before and after a watched launch. Each function is run by `count` threads, of which this is `index`.
#pragma once

#include "primitives.hpp"

namespace allotrace::kernels {

struct alignas(16) Piece {
  uint64_t words[2];
};

ALLOTRACE_DEVICE void prepare(const Run& run, uint32_t index, uint32_t count) {
  if (!index) run.answer->began = nanoseconds();
  Piece* const plan = static_cast<Piece*>(run.plan);
  const uint64_t before_parts = reinterpret_cast<Piece*>(run.parts) - plan;
  for (uint64_t i = index; i < before_parts; i += count) plan[i] = static_cast<const Piece*>(run.plan_on_host)[i];
  for (uint32_t i = count - 1 - index; i < run.part_count; i += count) {
    Part part = run.parts_on_host[i];
    const uint64_t hint = run.hints[part.hint], start = part.head.start;
    const bool has_hint = hint > start && hint < part.end;
    part.probe = ((has_hint ? hint : part.end - 1) - start) >> (part.head.bits & head::Shift);
    if (has_hint) part.head.bits |= head::HasProbe;
    run.parts[i] = part;
  }
  Piece* const zeroed = reinterpret_cast<Piece*>(run.counters);
  for (uint64_t i = index; i < run.zeroed_bytes / sizeof(Piece); i += count) zeroed[i] = {};
}

// One thread's share of a bitmap's edges.
struct EdgeSums {
  uint32_t count, last;
  uint64_t sum, squares;
};

ALLOTRACE_DEVICE void take(EdgeSums& sums, Edges& edges, uint32_t first_bit, uint32_t changes) {
  for (bool may_be_low = true; changes; changes &= changes - 1) {
    const uint32_t edge = sums.last = first_bit + lowest_bit(changes);
    ++sums.count, sums.sum += edge, sums.squares += uint64_t{edge} * edge;
    may_be_low = may_be_low && ~edge > fresh(edges.first + kEdges - 1);
    // Each place keeps the better of two values, and passes the other on.
    for (uint32_t i = 0, value = ~edge; may_be_low && value && i < kEdges; ++i) {
      const uint32_t old = raise(edges.first + i, value);
      if (old < value) value = old;
    }
  }
}

ALLOTRACE_DEVICE void flush(EdgeSums& sums, Edges& edges) {
  if (!sums.count) return;
  add(&edges.count, sums.count), raise(&edges.last, sums.last);
  add(&edges.sum, sums.sum), add(&edges.squares, sums.squares);
  sums = {};
}

// A part's last bit is never set, so no run goes on into the next part.
ALLOTRACE_DEVICE void find_edges(const Run& run, uint32_t index, uint32_t count) {
  EdgeSums reads{}, writes{};
  Seen* seen = run.seen;
  for (uint32_t i = index; i < run.cell_count; i += count) {
    const Cell cell = run.cells[i], before = i ? run.cells[i - 1] : Cell{};
    const uint32_t read = cell.read ^ (cell.read << 1 | before.read >> 31);
    const uint32_t written = cell.written ^ (cell.written << 1 | before.written >> 31);
    if (!read && !written) continue;
    const auto first_cell = [&](uint32_t part) { return uint64_t(run.parts[part].cells - run.cells); };
    const uint32_t part = rank(run.part_count, i, first_cell) - 1;
    if (seen != run.seen + part) flush(reads, seen->edges[Read]), flush(writes, seen->edges[Write]);
    seen = run.seen + part;
    take(reads, seen->edges[Read], (i - first_cell(part)) * 32, read);
    take(writes, seen->edges[Write], (i - first_cell(part)) * 32, written);
  }
  flush(reads, seen->edges[Read]), flush(writes, seen->edges[Write]);
}

ALLOTRACE_DEVICE void copy_fresh(void* to, const void* from, uint64_t bytes, uint32_t index, uint32_t count) {
  for (uint64_t i = index; i < bytes / 8; i += count) {
    static_cast<uint64_t*>(to)[i] = fresh(static_cast<const uint64_t*>(from) + i);
  }
}

// Once all edges have been found.
ALLOTRACE_DEVICE void publish(const Run& run, uint32_t index, uint32_t count) {
  copy_fresh(run.seen_on_host, run.seen, run.part_count * sizeof(Seen), index, count);
  for (uint32_t i = index; i < run.part_count; i += count) {
    const Part& part = run.parts[i];
    const uint32_t* first = run.seen[i].edges[Write].first;
    const uint64_t gap = ~fresh(first) ? ~fresh(first) - 1 : ~fresh(first + 1);
    if (fresh(first)) run.hints[part.hint] = part.head.start + (gap << (part.head.bits & head::Shift));
  }
  for (uint32_t i = index; i < run.stray_slots; i += count) {
    Stray& stray = run.strays[i];
    if (!stray.key) continue;
    if (!stray.is_part) stray.is_pointed_at = run.pointed_at[stray.region];
    run.strays_on_host[add(&run.counters->listed_strays, 1u)] = stray;
  }
}

// By one thread, once all is published.
ALLOTRACE_DEVICE void sign(const Run& run) {
  run.answer->stray_count = fresh(&run.counters->listed_strays);
  run.answer->has_overflowed = run.counters->has_overflowed;
  run.answer->ended = nanoseconds();
  fence();
  *static_cast<volatile uint32_t*>(&run.answer->is_done) = 1;
}

}  // namespace allotrace::kernels
