#include <algorithm>

#include "overlap.hpp"

namespace allotrace {
namespace {

// Past this many rows or slices we stop looking, and say that there is no overlap.
constexpr uint64_t kMaxSteps = 1 << 16;

bool is_range(Reach reach) { return reach == Reach::Range || reach == Reach::WholeRange; }

bool plane_meets(uint64_t base, const Strides& rows, uint64_t start, uint64_t end) {
  if (end <= base) return false;
  // The first row that ends after `start`.
  const uint64_t row = start < base + rows.width ? 0
                       : rows.pitch              ? (start - base - rows.width) / rows.pitch + 1
                                                 : rows.height;
  return row < rows.height && base + row * rows.pitch < end;
}

bool meets(const Access& access, const View<Strides>& strides, uint64_t start, uint64_t end) {
  if (access.end <= start || end <= access.start) return false;
  if (access.stride == kNone) return true;
  const Strides& rows = strides[access.stride];
  const uint64_t first = rows.slice && start > access.start ? (start - access.start) / rows.slice : 0;
  for (uint64_t z = first; z < std::min(rows.depth, first + kMaxSteps) && access.start + z * rows.slice < end; ++z) {
    if (plane_meets(access.start + z * rows.slice, rows, start, end)) return true;
  }
  return false;
}

bool ranges_meet(const Access& a, const Access& b, const View<Strides>& strides) {
  if (b.stride == kNone) return meets(a, strides, b.start, b.end);
  if (a.stride == kNone) return meets(b, strides, a.start, a.end);
  if (a.end <= b.start || b.end <= a.start) return false;
  const Strides& rows = strides[b.stride];
  for (uint64_t step = 0; rows.height && step < kMaxSteps && step / rows.height < rows.depth; ++step) {
    const uint64_t start = b.start + step / rows.height * rows.slice + step % rows.height * rows.pitch;
    if (meets(a, strides, start, start + rows.width)) return true;
  }
  return false;
}

bool pointers_meet(const Access& a, const Access& b) {
  if (a.reach == Reach::Exact && b.reach == Reach::Exact) return a.start < b.end && b.start < a.end;
  if (a.start != b.start || a.reach == Reach::SlicedBase || b.reach == Reach::SlicedBase) return false;
  return a.reach == Reach::Exact || b.reach == Reach::Exact || (a.reach == Reach::Covering && b.reach == a.reach);
}

// Any of the bytes may be the ones that an indexed access touches, so the other has to touch them all.
bool covers(const Access& other, const Access& indexed) {
  return other.reach <= Reach::Exact && other.stride == kNone && other.start <= indexed.start &&
         indexed.end <= other.end;
}

}  // namespace

bool overlap(const Access& a, const Access& b, const View<Strides>& strides) {
  if (a.reach == Reach::Unknown || b.reach == Reach::Unknown) return false;
  if (a.reach == Reach::Indexed) return covers(b, a);
  if (b.reach == Reach::Indexed) return covers(a, b);
  if (!is_range(a.reach)) return is_range(b.reach) ? overlap(b, a, strides) : pointers_meet(a, b);
  // A kernel that is given a block's start may work anywhere in it.
  if (b.reach == Reach::Base || b.reach == Reach::SlicedBase) return a.reach == Reach::WholeRange;
  return ranges_meet(a, b, strides);
}

}  // namespace allotrace
