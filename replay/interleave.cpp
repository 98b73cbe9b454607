// Lays an allocator's calls between the rows of a plan. replay/interleave.py explains the tables.
#include <algorithm>
#include <numeric>

#include "engine/tables.hpp"
#include "generated/models.hpp"

namespace allotrace::models {
namespace {

// So many rows are finished at a time, in every column, so that their calls are read from memory only once.
class Stretch {
 public:
  static constexpr int kRows = 2048;

  explicit Stretch(const View<MergedColumn>& columns) : columns_(columns) {}

  // Each of these gives the new row.
  Row add_row(Row row) {
    if (count_ == kRows) write();
    rows_[count_] = row;
    return first_ + count_++;
  }

  Row add_call(int32_t call, Row asking_row) {
    const Row place = add_row(asking_row);
    calls_[call_count_] = call, places_[call_count_++] = count_ - 1;
    return place;
  }

  void write() {
    for (const MergedColumn& column : columns_) {
      if (column.width == 1) write<uint8_t>(column);
      if (column.width == 2) write<uint16_t>(column);
      if (column.width == 4) write<uint32_t>(column);
      if (column.width == 8) write<uint64_t>(column);
    }
    first_ += count_;
    count_ = call_count_ = 0;
  }

 private:
  template <class Value>
  void write(const MergedColumn column) const {
    const Value* const of_rows = static_cast<const Value*>(column.of_rows);
    const char* const of_calls = static_cast<const char*>(column.of_calls);
    Value* __restrict const merged = static_cast<Value*>(column.merged) + first_;
    const int count = count_, call_count = of_calls ? call_count_ : 0;
#pragma GCC unroll 4
    for (int index = 0; index < count; ++index) merged[index] = of_rows[rows_[index]];
#pragma GCC unroll 4
    for (int index = 0; index < call_count; ++index) {
      std::memcpy(merged + places_[index], of_calls + calls_[index] * column.stride, sizeof(Value));
    }
  }

  const View<MergedColumn>& columns_;
  Row first_ = 0, rows_[kRows];
  int32_t calls_[kRows], places_[kRows];
  int count_ = 0, call_count_ = 0;
};

}  // namespace

ALLOTRACE_EXPORT int allotrace_interleave(const View<uint8_t>* is_kept, const View<int64_t>* keys,
                                          const View<MergedColumn>* columns, Outputs* outputs) {
  const auto work = [&] {
    Row* const row_of = output<Row>(outputs, is_kept->count);
    Row* const place_of = output<Row>(outputs, keys->count);
    std::vector<int32_t> order(keys->count);
    std::iota(order.begin(), order.end(), 0);
    if (!std::is_sorted(keys->begin(), keys->end())) {
      std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return (*keys)[a] < (*keys)[b]; });
    }
    Stretch stretch(*columns);
    auto next = order.begin();
    const auto add_calls_before = [&](int64_t key) {
      for (; next != order.end() && (*keys)[*next] < key; ++next) {
        place_of[*next] = stretch.add_call(*next, ((*keys)[*next] + 1) / 3);
      }
    };
    for (Row row = 0; row < is_kept->count; ++row) {
      add_calls_before(int64_t{3} * row);
      row_of[row] = (*is_kept)[row] ? stretch.add_row(row) : kNone;
    }
    add_calls_before(INT64_MAX);
    stretch.write();
  };
  return guarded(outputs, work, is_kept, keys, columns);
}

}  // namespace allotrace::models
