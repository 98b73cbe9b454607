#include "arguments.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "memory_map.hpp"
#include "recorder/os/modules.hpp"
#include "recorder/stacks/frames.hpp"
#include "unaligned.hpp"

namespace allotrace {

struct Kernel {
  struct Parameter {
    uint16_t offset, size;
  };
  enum History : uint8_t { HeldPointer = 1, Reported = 2, HeldNoise = 0x80 };  // the bit that movemask gathers

  int32_t label = 0;
  Generation generation = 0;  // of the label
  uint32_t flags = 0;         // of each launch
  arena::Vector<Parameter> parameters;
  arena::Vector<uint8_t> history;           // of each 8-byte slot
  std::array<const void*, 4> next_reads{};  // the cache lines of the kernel that was launched after it
  std::optional<TensorLists> lists;
  std::string name;
};

namespace {

constexpr size_t kMaxParameterBytes = 32768;
constexpr size_t kSmallParameter = 64;  // larger structs have unused slots, full of whatever the stack held
constexpr size_t kUploadBytes = 4096;

constexpr size_t kMaxCarried = 256;
constexpr uint16_t kNoParameter = UINT16_MAX;

struct Kernels {
  std::deque<Kernel, arena::Allocator<Kernel>> described;
  FlatMap<Kernel*> by_function;
  Kernel* last = nullptr;

  // A step has more kernels than stay in the processor's cache, but launches them in the same order.
  void fetch_next(Kernel& kernel) {
    if (last) last->next_reads = {&kernel, &kernel.next_reads, kernel.parameters.data(), kernel.history.data()};
    last = &kernel;
    for (const void* line : kernel.next_reads) __builtin_prefetch(line);
  }
};

ALLOTRACE_COLD Kernel describe(CUfunction function, const char* symbol) {
  // A launch takes a CUfunction or a CUkernel, and only the driver can tell which.
  const auto as_kernel = reinterpret_cast<CUkernel>(function);
  Kernel kernel;
  std::vector<Kernel::Parameter> parameters;
  size_t offset, size, slots = 0;
  const bool is_kernel = driver().cuFuncGetParamInfo(function, 0, &offset, &size) == CUDA_ERROR_INVALID_HANDLE;
  for (size_t index = 0; index < kMaxParameterBytes; ++index) {
    const CUresult result = is_kernel ? driver().cuKernelGetParamInfo(as_kernel, index, &offset, &size)
                                      : driver().cuFuncGetParamInfo(function, index, &offset, &size);
    kernel.flags = result == CUDA_ERROR_INVALID_VALUE ? 0 : flag::Truncated;  // that error is past the last one
    if (result != CUDA_SUCCESS || offset + size > kMaxParameterBytes) break;
    parameters.push_back({uint16_t(offset), uint16_t(size)});
    slots = std::max(slots, (offset + size) / 8);
  }
  kernel.parameters.assign(parameters.begin(), parameters.end());
  kernel.history.resize(slots);
  if (!symbol) is_kernel ? driver().cuKernelGetName(&symbol, as_kernel) : driver().cuFuncGetName(&symbol, function);
  kernel.name = symbol ? symbol : "";
  std::vector<size_t> sizes;
  for (const Kernel::Parameter& parameter : kernel.parameters) sizes.push_back(parameter.size);
  kernel.lists = TensorLists::of(kernel.name, sizes);
  return kernel;
}

// These libraries pass pointers that lie before or after their block, or that the kernel never follows.
ALLOTRACE_COLD bool is_called_by_vendor(Thread& thread) {
  const NativePath& frames = native_path(thread);
  for (size_t i = 0; i < std::min<size_t>(frames.count, 24); ++i) {
    const auto module = module_at(frames[i]);
    const std::string name = module ? module->file_name() : "";
    for (const char* library :
         {"libcublas", "libcudnn", "libcudss", "libcufft", "libcufile", "libcurand", "libcusolver", "libcusparse",
          "libcutensor", "libnccl", "libnpp", "libnvcomp", "libnvinfer", "libnvjpeg", "libnvshmem"}) {
      if (name.rfind(library, 0) == 0) return true;
    }
  }
  return false;
}

// Where Linux puts the stack and mappings. Two 32-bit integers side by side nearly always fall below.
bool is_high_address(uint64_t word) { return word >> 44 && !(word >> 48); }

const uint64_t program = getauxval(AT_PHDR);

// The heap of a program that is not position-independent lies low, among ordinary integers.
bool is_in_low_heap(uint64_t word) {
  return word > program && word % 16 == 0 && word < reinterpret_cast<uint64_t>(sbrk(0));
}

struct Buffer {
  const char* bytes = nullptr;
  size_t size = 0;
};

Buffer buffer_in(void** extra) {
  Buffer buffer;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer.bytes = static_cast<const char*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[1]) buffer.size = *static_cast<size_t*>(extra[1]);
  }
  return buffer;
}

ALLOTRACE_COLD void write_noisy_slot(const Kernel& kernel, size_t index, size_t at, const Lock& lock) {
  Recorder::get().write_record(NoisySlotSlot{SlotType::NoisySlot, kernel.label, int32_t(index), int32_t(at)}, lock);
}

// A size cap drops an old label along with its noisy slots, so those are written again for the new one.
ALLOTRACE_COLD void renew_label(Kernel& kernel, const Lock& lock) {
  kernel.label = Recorder::get().id_of(kernel.name, lock);
  kernel.generation = Recorder::get().generation();
  for (size_t index = 0; index < kernel.parameters.size(); ++index) {
    const auto [offset, size] = kernel.parameters[index];
    for (size_t at = 0; offset % 8 == 0 && at + 8 <= size; at += 8) {
      if (kernel.history[(offset + at) / 8] & Kernel::Reported) write_noisy_slot(kernel, index, at, lock);
    }
  }
}

// Most words of a large struct say nothing new: they are zero, or are far from CUDA's addresses in a slot that has held
// noise before. This gives a bit for each other word among the eight, with no branch on what they hold.
uint64_t news_among_eight([[maybe_unused]] const char* words, [[maybe_unused]] const uint8_t* histories,
                          [[maybe_unused]] Span cudas) {
#ifdef __SSE2__
  using Halves = uint32_t __attribute__((vector_size(16)));
  const uint32_t lowest = cudas.start >> 32, range = (cudas.end >> 32) - lowest;
  __m128i is_far[2], is_zero[2];
  for (int four : {0, 1}) {
    const auto first = read<__m128>(words + 32 * four), second = read<__m128>(words + 32 * four + 16);
    const auto low = Halves(_mm_shuffle_ps(first, second, 0x88)), high = Halves(_mm_shuffle_ps(first, second, 0xDD));
    is_far[four] = __m128i(high - lowest > range), is_zero[four] = __m128i((high | low) == 0);
  }
  const __m128i bytes = _mm_packs_epi16(_mm_packs_epi32(is_far[0], is_far[1]), _mm_packs_epi32(is_zero[0], is_zero[1]));
  const int far_and_zero = _mm_movemask_epi8(bytes);
  const int held_noise = _mm_movemask_epi8(_mm_set_epi64x(0, read<int64_t>(histories)));
  return ~(far_and_zero >> 8 | (far_and_zero & held_noise)) & 0xFF;
#else
  return 0xFF;
#endif
}

// The same for up to 64 words. The last eight overlap those before them, which may lie before `words`.
uint64_t news_among(const char* words, const uint8_t* histories, size_t count, Span cudas) {
  const ptrdiff_t last = count - 8;
  uint64_t news = news_among_eight(words + 8 * last, histories + last, cudas) << 56 >> (64 - count);
  for (ptrdiff_t i = 0; i < last; i += 8) news |= news_among_eight(words + 8 * i, histories + i, cudas) << i;
  return news;
}

// One parameter of a launch. A packed buffer may hold fewer bytes of it than the kernel takes.
struct Argument {
  Kernel& kernel;
  size_t index;
  Kernel::Parameter parameter;
  uint8_t* histories;  // of its slots
  const char* bytes;
  size_t size;
};

// Floats and seeds look like huge integers; a length does not.
void note_length(Event& launch, const Argument& argument) {
  if (argument.size != 4 && argument.size != 8) return;
  const bool is_narrow = argument.size == 4;
  const uint64_t number = is_narrow ? read<uint32_t>(argument.bytes) : read<uint64_t>(argument.bytes);
  if (number < (is_narrow ? 1u << 29 : UINT32_MAX)) launch.value = std::max<int64_t>(launch.value, number);
}

// For a word that the map does not hold.
bool may_be_pointer(uint64_t word, const Argument& argument, const MemoryMap& map) {
  if (argument.parameter.size > kSmallParameter) return false;
  return is_high_address(word) || map.has_seen(word) || (argument.size == 8 && is_in_low_heap(word));
}

// A word that the map does not hold is left Unknown, for `resolve` to ask about once the lock is released.
void scan_word(Event& launch, const Argument& argument, size_t slot, MemoryMap& map, const Lock& lock) {
  const auto word = read<uint64_t>(argument.bytes + 8 * slot);
  if (!word) return;
  const MemoryMap::Found* found = map.look_up(word);
  const bool is_candidate = found || may_be_pointer(word, argument, map);
  uint8_t& history = argument.histories[slot];
  history |= is_candidate ? Kernel::HeldPointer : Kernel::HeldNoise;
  if (history == (Kernel::HeldPointer | Kernel::HeldNoise)) {
    history |= Kernel::Reported;
    write_noisy_slot(argument.kernel, argument.index, 8 * slot, lock);
  }
  if (!is_candidate) return;
  // Filled where it lies: a copy would have to wait for these narrow stores.
  PointerWord& pointer = launch.pointers.emplace_back();
  pointer.address = word, pointer.offset = 8 * slot;
  pointer.parameter = argument.index, pointer.parameter_size = argument.parameter.size;
  pointer.memory = found ? found->memory : Memory::Unknown;
  pointer.flags = (found ? found->unseen : map.has_seen(word)) ? pointer_flag::Unseen : 0;
}

void scan_argument(Event& launch, const Argument& argument, MemoryMap& map, const Lock& lock) {
  note_length(launch, argument);
  if (argument.parameter.offset % 8) return;
  for (size_t first = 0; first < argument.size / 8; first += 64) {
    const size_t count = std::min<size_t>(argument.size / 8 - first, 64);
    uint64_t news = argument.size <= kSmallParameter
                        ? (1 << count) - 1
                        : news_among(argument.bytes + 8 * first, argument.histories + first, count, map.bounds());
    for (; news; news &= news - 1) scan_word(launch, argument, first + __builtin_ctzll(news), map, lock);
  }
}

ALLOTRACE_APART void resolve(Thread& thread, PointerWord& pointer) {
  // Padding can hold the same stray address in every launch, and asking costs a system call. An old answer is good
  // enough for a word inside a struct; a whole parameter is asked about again unless it was the host's.
  const uint64_t page = pointer.address >> 12;
  auto& [probed, memory] = thread.probed_pages[page % thread.probed_pages.size()];
  const bool was_cuda_memory = std::exchange(pointer.flags, 0);
  if (probed == page && !was_cuda_memory && (memory == Memory::Pageable || pointer.parameter_size > 8)) {
    pointer.memory = memory;
  } else if (!was_cuda_memory && !Recorder::get().is_late() && is_in_heap(pointer.address)) {
    pointer.memory = Memory::Pageable;  // or we would have seen it registered
  } else if (const Region region = ask_driver(pointer.address); region.memory != Memory::Unknown) {
    pointer.memory = region.memory;
    pointer.flags = pointer_flag::Unseen;
  } else {
    probed = page;
    pointer.memory = memory = probe_host(pointer.address);
  }
}

ALLOTRACE_COLD void learn(Thread& thread, CUfunction function, const char* symbol) {
  Kernel kernel = describe(function, symbol);
  if (is_called_by_vendor(thread)) kernel.flags |= flag::Vendor;
  const Lock lock(Recorder::get().mutex());
  auto& [described, by_function, last] = state<Kernels>(lock);
  if (!by_function.find(uintptr_t(function))) {
    by_function.put(uintptr_t(function), &described.emplace_back(std::move(kernel)));
  }
}

// Returns false if the kernel has to be described first.
bool scan_known(Event& launch, CUfunction function, Grid grid, void** parameters, void** extra, const Lock& lock) {
  Kernels& kernels = state<Kernels>(lock);
  Kernel* const* found = kernels.by_function.find(uintptr_t(function));
  if (!found) return false;
  Kernel& kernel = **found;
  kernels.fetch_next(kernel);
  if (kernel.generation != Recorder::get().generation()) renew_label(kernel, lock);
  launch.label = kernel.label;
  launch.flags |= kernel.flags;
  const Buffer buffer = parameters ? Buffer{} : buffer_in(extra);
  MemoryMap& map = state<MemoryMap>(lock);
  for (size_t i = 0, count = kernel.parameters.size(); i < count; ++i) {
    const auto [offset, size] = kernel.parameters[i];
    const char* const bytes = parameters                             ? static_cast<const char*>(parameters[i])
                              : offset < buffer.size && buffer.bytes ? buffer.bytes + offset
                                                                     : nullptr;
    const size_t length = parameters ? size : std::min<size_t>(size, buffer.size - offset);
    uint8_t* const histories = kernel.history.data() + offset / 8;
    if (bytes) scan_argument(launch, {kernel, i, {offset, size}, histories, bytes, length}, map, lock);
  }
  if (kernel.lists && parameters && parameters[kernel.lists->parameter()]) {
    kernel.lists->flag_entries(launch, static_cast<const char*>(parameters[kernel.lists->parameter()]), grid);
  }
  return true;
}

ALLOTRACE_APART void add_carried(Thread& thread, Event& launch) {
  for (uint64_t address : thread.carried) {
    const auto is_same = [&](const PointerWord& pointer) { return pointer.address == address; };
    if (std::any_of(launch.pointers.begin(), launch.pointers.end(), is_same)) continue;
    launch.pointers.push_back({address, 0, kNoParameter, 8, region_at(address).memory, pointer_flag::NoisySlot});
  }
  if (thread.carried.size() == kMaxCarried) launch.flags |= flag::Truncated;
  thread.carried.clear();
}

}  // namespace

ALLOTRACE_HOT void scan_launch(Thread& thread, Event& launch, CUfunction function, const char* symbol, Grid grid,
                               void** parameters, void** extra) {
  if (!function) return;
  while (!scan_known(launch, function, grid, parameters, extra, Lock(Recorder::get().mutex()))) {
    learn(thread, function, symbol);
  }
  for (PointerWord& pointer : launch.pointers) {
    if (pointer.memory == Memory::Unknown) resolve(thread, pointer);
  }
  if (!thread.carried.empty()) add_carried(thread, launch);
}

void carry_to_next_launch(Thread& thread, uint64_t address) {
  if (address && thread.carried.size() < kMaxCarried) thread.carried.push_back(address);
}

bool may_be_host_address(uint64_t word) { return is_high_address(word) || is_in_low_heap(word); }

void forget_kernels() {
  const Lock lock(Recorder::get().mutex());
  state<Kernels>(lock) = {};
}

bool scan_upload(Event& copy) {
  if (!is_host(copy.source_memory) || is_host(copy.memory) || copy.shape || copy.address % 8) return false;
  const Lock lock(Recorder::get().mutex());
  MemoryMap& map = state<MemoryMap>(lock);
  if (const Region* source = map.find(copy.source); source && source->write_combined) return false;
  const size_t size = std::min<uint64_t>(copy.size, kUploadBytes);
  for (size_t at = 0; at + 8 <= size; at += 8) {
    const auto word = read<uint64_t>(reinterpret_cast<const char*>(copy.source) + at);
    if (const Region* region = map.find(word)) copy.pointers.push_back({word, uint16_t(at), 0, 8, region->memory, 0});
  }
  if (!copy.pointers.empty() && size < copy.size) copy.flags |= flag::Truncated;
  return !copy.pointers.empty();
}

}  // namespace allotrace
