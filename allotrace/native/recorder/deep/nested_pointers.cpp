// Follows a launch's pointers through the structures that the host has built in managed and pinned memory.
#include <algorithm>

#include "parts.hpp"
#include "recorder/cuda/arguments.hpp"
#include "recorder/cuda/memory_map.hpp"

namespace allotrace::deep {
namespace {

constexpr int kMaxDepth = 4;
constexpr uint64_t kBytesPerStructure = 1024;
constexpr size_t kMaxStructures = 64, kMaxReports = 8;
// Reading managed memory moves its page to the host. A large block is an array of data, and is left where it is.
constexpr uint64_t kLargestManaged = 1 << 20;

struct Structure {
  uint64_t address;
  int parameter, depth;
  std::string path;
};

// How many bytes the host may read there now.
uint64_t readable(const Thread& thread, const Block& block, uint64_t address) {
  const uint64_t size = std::min(block.end - address, kBytesPerStructure);
  if (block.is_slab || !block.is_usable || address % 8) return 0;
  if (is_page_locked(block.memory)) return is_guarded(address, address + size) ? 0 : size;
  // Without concurrent access, the host faults on managed memory while any kernel runs.
  int concurrent = 0;
  if (block.memory != Memory::Managed || block.end - block.start > kLargestManaged) return 0;
  driver().cuDeviceGetAttribute(&concurrent, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, thread.device);
  return concurrent ? size : 0;
}

// The kind of memory behind a word that points to host or freed memory. Unknown for any other word.
Memory suspect_memory(uint64_t word, const std::optional<Block>& block) {
  if (block) return block->is_slab && word % 256 == 0 ? block->memory : Memory::Unknown;
  const bool was_cuda_memory = state<MemoryMap>(Lock(Recorder::get().mutex())).has_seen(word);
  if (!was_cuda_memory && !may_be_host_address(word)) return Memory::Unknown;
  if (ask_driver(word).memory != Memory::Unknown) return was_cuda_memory ? Memory::Device : Memory::Unknown;
  const Memory memory = probe_host(word);
  return was_cuda_memory || memory == Memory::Pageable ? memory : Memory::Unknown;
}

}  // namespace

void follow_structures(Thread& thread, const Event& launch) {
  std::vector<Structure> found;
  for (const PointerWord& pointer : launch.pointers) {
    const bool is_shared = pointer.memory == Memory::Managed || is_page_locked(pointer.memory);
    if (is_shared && pointer.parameter_size <= 64) found.push_back({pointer.address, pointer.parameter, 1, ""});
  }
  size_t reports = 0;
  for (size_t next = 0; next < std::min(found.size(), kMaxStructures); ++next) {
    const Structure at = found[next];
    const std::optional<Block> holder = block_at(at.address);
    const uint64_t size = holder ? readable(thread, *holder, at.address) : 0;
    for (uint64_t offset = 0; offset + 8 <= size && reports < kMaxReports; offset += 8) {
      const uint64_t word = *reinterpret_cast<const volatile uint64_t*>(at.address + offset);
      if (word < 1 << 20) continue;
      const std::optional<Block> block = block_at(word);
      const auto path = [&] { return at.path + (at.path.empty() ? "+" : ", +") + std::to_string(offset); };
      if (const Memory memory = suspect_memory(word, block); memory != Memory::Unknown) {
        write_observation(thread, Op::Reached, launch.time, word, 0, at.parameter, memory, path());
        ++reports;
      } else if (block) {
        wait_for_poison(launch, word);
        const bool is_new = std::none_of(found.begin(), found.end(), [&](auto& s) { return s.address == word; });
        if (at.depth < kMaxDepth && is_new && block->memory != Memory::Device) {
          found.push_back({word, at.parameter, at.depth + 1, path()});
        }
      }
    }
  }
}

}  // namespace allotrace::deep
