#include "tensor_lists.hpp"

#include "unaligned.hpp"

namespace allotrace {
namespace {

// By the number of lists. tools/check_wheels.py compares these with each release's MultiTensorApply.cuh.
constexpr size_t kTensors[] = {110, 64, 48, 36, 30};
constexpr size_t kTensorsWithScalars[] = {96, 64, 48, 36, 30};
constexpr size_t kTensorsWithWideScalars[] = {72, 60, 48, 36, 30};
constexpr size_t kBlocks = 320;
constexpr size_t kLargeScale = 7;  // for CUDA 13, newer releases hold this many times as much

constexpr size_t kNormResults = 400;
constexpr size_t kCatShapeBytes = 32;

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// The first integer among the template arguments that follow `name`, or 0.
size_t depth_after(std::string_view kernel, std::string_view name) {
  if (!has(kernel, name)) return 0;
  const size_t at = kernel.find("Li", kernel.find(name) + name.size());
  if (at == kernel.npos || at + 3 >= kernel.size() || kernel[at + 3] != 'E') return 0;
  const size_t depth = kernel[at + 2] - '0';
  return depth <= std::size(kTensors) ? depth : 0;
}

}  // namespace

std::optional<TensorLists> TensorLists::of(std::string_view kernel, const std::vector<size_t>& sizes) {
  if (kernel.rfind("_ZN2at6native", 0) != 0 || sizes.size() < 2) return {};
  if (has(kernel, "25multi_tensor_apply_kernelI")) return of_multi_tensor(kernel, sizes[0]);
  TensorLists lists;
  lists.parameter_ = 1;
  if (has(kernel, "_cleanupI") && has(kernel, "19TensorListAddressesE") && sizes[1] == 8 * kNormResults) {
    lists.capacity_ = kNormResults;
    return lists;
  }
  if (!has(kernel, "CatArrayBatchedCopy") || !has(kernel, "25CatArrInputTensorMetadataI")) return {};
  // Each input has an address, three 32-bit numbers and a flag. Strided inputs each have a shape too.
  lists.selection_ = Selection::ByGridY;
  for (const auto& [inputs, shapes] : {std::pair{128u, 1u}, std::pair{64u, 64u}}) {
    lists.capacity_ = inputs;
    if (sizes[1] == 21 * inputs + kCatShapeBytes * shapes) return lists;
  }
  return {};
}

// After the rows of addresses come a row of lengths; a row of steps' addresses, or a scalar for each tensor; the table
// of tensors; a table of 32-bit chunk numbers; and, where there are no scalars, one more integer.
std::optional<TensorLists> TensorLists::of_multi_tensor(std::string_view kernel, size_t size) {
  const size_t plain = depth_after(kernel, "18TensorListMetadataI");
  const size_t fused = depth_after(kernel, "32FusedOptimizerTensorListMetadataI");
  const size_t scalars = depth_after(kernel, "28TensorListScalarListMetadataI");
  const size_t depth = plain | fused | scalars;
  if (bool(plain) + bool(fused) + bool(scalars) != 1) return {};
  TensorLists lists;
  lists.selection_ = Selection::ByTable;
  lists.address_rows_ = ((1 << depth) - 1) | bool(fused) << (depth + 1);
  for (const size_t scale : {size_t{1}, kLargeScale}) {
    for (const size_t scalar : {0, 1, 2, 4, 8, 16}) {
      if (bool(scalar) != bool(scalars)) continue;
      const size_t* tensors = !scalar ? kTensors : scalar < 16 ? kTensorsWithScalars : kTensorsWithWideScalars;
      lists.capacity_ = scale * tensors[depth - 1];
      lists.max_blocks_ = scale * kBlocks;
      lists.tensor_bytes_ = scale == 1 ? 1 : 2;
      lists.tensors_at_ = lists.capacity_ * (8 * (depth + 1 + bool(fused)) + scalar);
      if (size == lists.tensors_at_ + lists.max_blocks_ * (lists.tensor_bytes_ + 4) + (scalar ? 0 : 8)) return lists;
    }
  }
  return {};
}

// The blocks go through the tensors, and through each one's chunks, in order. If they do not, the layout is another.
TensorLists::Entries TensorLists::entries_by_table(const char* bytes, size_t blocks) const {
  if (!blocks || blocks > max_blocks_) return {};
  const char *tensors = bytes + tensors_at_, *chunks = tensors + max_blocks_ * tensor_bytes_;
  const auto first_chunk = read<uint32_t>(chunks);
  size_t last_tensor = 0;
  for (uint32_t block = 0, next_chunk = first_chunk; block < blocks; ++block, ++next_chunk) {
    const size_t tensor = tensor_bytes_ == 1 ? read<uint8_t>(tensors + block) : read<uint16_t>(tensors + 2 * block);
    if (block && tensor == last_tensor + 1) last_tensor = tensor, next_chunk = 0;
    if (tensor != last_tensor || read<uint32_t>(chunks + 4 * block) != next_chunk) return {};
  }
  return {last_tensor + 1, first_chunk > 0};
}

void TensorLists::flag_entries(Event& launch, const char* bytes, Grid grid) const {
  const Entries entries = selection_ == Selection::ByTable   ? entries_by_table(bytes, grid.x)
                          : selection_ == Selection::ByGridX ? Entries{grid.x}
                                                             : Entries{grid.y};
  if (entries.count > capacity_) return;
  const char* cat_lengths = bytes + 16 * capacity_;
  for (PointerWord& pointer : launch.pointers) {
    const uint32_t word = pointer.offset / 8, row = word / uint32_t(capacity_), entry = word % uint32_t(capacity_);
    if (pointer.parameter != parameter_ || entry >= entries.count || row >= 8 || !(address_rows_ >> row & 1)) continue;
    if (selection_ == Selection::ByGridY && !read<uint32_t>(cat_lengths + 4 * entry)) continue;
    pointer.flags |= pointer_flag::Listed | row << kListShift;
    if (entry == 0 && entries.resumes_first) pointer.flags |= pointer_flag::Resumed;
  }
}

}  // namespace allotrace
