// What PyTorch is doing when it allocates: the tensor's shape, the module, and the autograd node.
//
// Module hooks and saved-tensor hooks would turn off PyTorch's fast paths and change what torch.compile builds. So the
// module is read from Python's frames, and the rest from three functions whose mangled names fix their signatures.
// hooks/facts/torch_layout.py checks the few offsets that are used here before it turns any of this on.
#include <dlfcn.h>

#include <charconv>
#include <cstring>
#include <memory>
#include <utility>

#include "facts.hpp"
#include "recorder/os/modules.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace::facts {
namespace {

constexpr uint64_t kLargeBytes = 64 << 10;  // smaller tensors get no shape
constexpr size_t kMaxDimensions = 12;
constexpr size_t kAfterCounts = 16;  // the first member of a c10::intrusive_ptr_target
constexpr size_t kStorageDevice = 40, kStorageBytes = 48;
enum TensorFlag : uint8_t { kInBackward = 1, kInOptimizer = 2, kGradMode = 4 };

// In the order of c10::ScalarType.
constexpr std::string_view kDtypes[] = {"uint8",           "int8",
                                        "int16",           "int32",
                                        "int64",           "float16",
                                        "float32",         "float64",
                                        "complex32",       "complex64",
                                        "complex128",      "bool",
                                        "qint8",           "quint8",
                                        "qint32",          "bfloat16",
                                        "quint4x2",        "quint2x4",
                                        "bits1x8",         "bits2x4",
                                        "bits4x2",         "bits8",
                                        "bits16",          "float8_e5m2",
                                        "float8_e4m3fn",   "float8_e5m2fnuz",
                                        "float8_e4m3fnuz", "uint16",
                                        "uint32",          "uint64"};

struct Sizes {
  const int64_t* data;
  size_t count;
};

// An at::TensorBase, or a pointer to a node. Having a destructor, it is returned the way the real ones are.
struct Returned {
  void* pointer;
  ~Returned() {}
};

struct NewTensor {
  Sizes sizes;
  int8_t dtype;
};

struct Torch {
  size_t sequence_offset;  // in a Node; 0 when unknown
  int device_type;
  uint64_t (*next_sequence)();
  bool (*is_grad_enabled)();
  void* current_node;
  Returned (*empty)(Sizes, void*, uint64_t, int8_t, uint16_t);
  Returned (*empty_strided)(Sizes, Sizes, void*, uint64_t, int8_t);
  void (*save)(void*, void* const*, bool, bool);
} torch;
std::atomic<bool> is_watching{false};

thread_local const NewTensor* new_tensor = nullptr;
std::atomic<uint8_t> last_phase{0};
Name tensors_table("tensors"), saved_table("saved");
// Several nodes save one block, and a record for each would add nothing. Emptied whenever the phase changes.
std::array<std::atomic<uint64_t>, 64> recently_saved{};

struct Modules {
  struct Known {
    int32_t number = 0;
    bool is_named = false;
  };
  std::unordered_map<const void*, Known> by_object;
  FlatMap<int32_t> named;  // the numbers of those that have been run, which each allocation asks for
  int32_t count = 0;

  Known& of(const void* object) {
    Known& known = by_object[object];
    if (!known.number) known.number = ++count;
    return known;
  }

  Known running(const void* object) {
    const int32_t* const number = named.find(uintptr_t(object));
    return number ? Known{*number, true} : first_running(object);
  }

  ALLOTRACE_COLD Known first_running(const void* object) {
    const Known known = of(object);
    if (known.is_named) named.put(uintptr_t(object), known.number);
    return known;
  }

  void forget(const void* object) {
    by_object.erase(object);
    if (named.find(uintptr_t(object))) named.clear();
  }
};

struct Tensors {
  struct KnownShape {
    uint64_t hash = 0;
    TextId text = 0;
  };
  int64_t last_allocation = 0;  // its time
  std::array<KnownShape, 256> shapes;
};

class Making {
 public:
  Making(Sizes sizes, int8_t dtype) : tensor_{sizes, dtype}, outer_(std::exchange(new_tensor, &tensor_)) {}
  Making(const Making&) = delete;
  ~Making() { new_tensor = outer_; }

 private:
  const NewTensor tensor_, *const outer_;
};

ALLOTRACE_HOT Returned empty(Sizes sizes, void* allocator, uint64_t keys, int8_t dtype, uint16_t memory_format) {
  const Making making(sizes, dtype);
  return torch.empty(sizes, allocator, keys, dtype, memory_format);
}

ALLOTRACE_HOT Returned empty_strided(Sizes sizes, Sizes strides, void* allocator, uint64_t keys, int8_t dtype) {
  const Making making(sizes, dtype);
  return torch.empty_strided(sizes, strides, allocator, keys, dtype);
}

template <class Type>
Type member(const void* object, size_t offset) {
  return *reinterpret_cast<const Type*>(static_cast<const char*>(object) + offset);
}

// Of a TensorImpl's storage; 0 if it has none on that type of device.
uint64_t address_of(const void* tensor, int device_type) {
  const void* storage = member<const void*>(tensor, kAfterCounts);
  return storage && member<int8_t>(storage, kStorageDevice) == device_type ? member<uint64_t>(storage, kAfterCounts)
                                                                           : 0;
}

// Recorder::add_record looks up every text, which is too slow for a record at each allocation.
template <class Record>
void write(int32_t table, const Record& record, uint8_t texts, int64_t time, bool is_exact, const Lock& lock) {
  SideRecordSlot slot;
  std::memcpy(slot.record, &record, slot.length = sizeof record);
  slot.texts = texts;
  slot.table = table;
  slot.is_exact = is_exact;
  slot.time = time;
  if (Recorder::get().takes_marks(lock)) Recorder::get().write_record(slot, lock);
}

std::atomic<uint64_t>& saved_entry(uint64_t address) { return recently_saved[mix(0, address) % recently_saved.size()]; }

ALLOTRACE_HOT void save(void* self, void* const* tensor, bool is_output, bool is_inplace_on_view) {
  const uint64_t address = Recorder::get().is_on() ? address_of(*tensor, torch.device_type) : 0;
  if (address && saved_entry(address).exchange(address, std::memory_order_relaxed) != address) {
    hook([&](Thread&) {
      SavedRecord record;
      record.address = address;
      record.sequence = torch.next_sequence() - 1;
      const int32_t table = Recorder::get().id_of(saved_table);
      const Lock lock(Recorder::get().mutex());
      write(table, record, 0, state<Tensors>(lock).last_allocation, false, lock);
    });
  }
  torch.save(self, tensor, is_output, is_inplace_on_view);
}

// The engine and its thread each hold the node that is running, so ours is never the last reference but one, at which
// PyTorch would take the GIL.
std::optional<int64_t> running_node() {
  if (!torch.sequence_offset) return {};
  if (torch.sequence_offset > kAfterCounts) {  // it derives from enable_shared_from_this
    const auto node = reinterpret_cast<std::shared_ptr<void> (*)()>(torch.current_node)();
    return node ? std::optional(member<int64_t>(node.get(), torch.sequence_offset)) : std::nullopt;
  }
  void* const node = reinterpret_cast<Returned (*)()>(torch.current_node)().pointer;
  if (!node) return {};
  __atomic_fetch_sub(static_cast<uint64_t*>(node) + 1, 1, __ATOMIC_ACQ_REL);
  return member<int64_t>(node, torch.sequence_offset);
}

// `float32[16, 512]`
ALLOTRACE_COLD TextId spell(const NewTensor& tensor, const Lock& lock) {
  if (tensor.sizes.count > kMaxDimensions) return 0;
  char text[32 + 22 * kMaxDimensions];
  const size_t dtype = tensor.dtype;
  char* end = text + (dtype < std::size(kDtypes) ? kDtypes[dtype].copy(text, 31) : 0);
  *end++ = '[';
  for (size_t i = 0; i < tensor.sizes.count; ++i) {
    if (i) *end++ = ',', *end++ = ' ';
    end = std::to_chars(end, end + 20, tensor.sizes.data[i]).ptr;
  }
  *end++ = ']';
  return Recorder::get().id_of({text, size_t(end - text)}, lock);
}

TextId shape_of(const NewTensor& tensor, const Lock& lock) {
  uint64_t hash = mix(mix(0, Recorder::get().generation()), tensor.sizes.count << 8 | uint8_t(tensor.dtype));
  for (size_t i = 0; i < tensor.sizes.count; ++i) hash = mix(hash, tensor.sizes.data[i]);
  auto& shapes = state<Tensors>(lock).shapes;
  Tensors::KnownShape& known = shapes[hash % shapes.size()];
  if (known.hash != hash) known = {hash, spell(tensor, lock)};
  return known.text;
}

template <class Function>
void redirect(void* library, const char* symbol, Function*& original, Function* ours, const char* importer) {
  original = reinterpret_cast<Function*>(dlsym(library, symbol));
  for (const Module& module : original ? loaded_modules() : std::vector<Module>()) {
    if (module.file_name() != importer) continue;
    for (uintptr_t* slot : call_slots(module, symbol)) patch(module, slot, reinterpret_cast<uintptr_t>(ours));
  }
}

ALLOTRACE_COLD void begin_phase(uint8_t phase) {
  last_phase = phase;
  for (auto& entry : recently_saved) entry.store(0, std::memory_order_relaxed);
  request(kFindRoles);
}

}  // namespace

TensorFacts::TensorFacts(const Thread& thread, const Event& allocation) {
  if (!is_watching.load(std::memory_order_acquire) || !allocation.size) return;
  const std::optional<int64_t> node = running_node();
  const uint8_t phase = (node ? kInBackward : 0) | (thread.callers.has_other ? kInOptimizer : 0);
  if (last_phase.load(std::memory_order_relaxed) != phase) begin_phase(phase);
  saved_entry(allocation.address).store(0, std::memory_order_relaxed);
  record_.sequence = torch.next_sequence() - 1;
  record_.node = node.value_or(-1);
  record_.flags = phase | (torch.is_grad_enabled() ? kGradMode : 0);
  table_ = Recorder::get().id_of(tensors_table);
}

void TensorFacts::write(const Thread& thread, const Event& allocation, const Lock& lock) {
  if (!table_) return;
  state<Tensors>(lock).last_allocation = allocation.time;
  if (thread.callers.self) {
    const Modules::Known known = state<Modules>(lock).running(thread.callers.self);
    record_.module = known.number;
    is_module_named_ = known.is_named;
  }
  if (allocation.size >= kLargeBytes && new_tensor) record_.shape = shape_of(*new_tensor, lock);
  if (record_.shape || record_.module || (record_.flags & ~kGradMode) || record_.sequence >= 0) {
    facts::write(table_, record_, 1, allocation.time, true, lock);
  }
}

// The code objects are those of Module._wrapped_call_impl, and of the wrapper round Optimizer.step.
// `maker` is the library whose calls make the device's tensors.
ALLOTRACE_EXPORT int allotrace_describe_tensors(const void* call_code, const void* step_code, int sequence_offset,
                                                int device_type, const char* maker) {
  void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library || is_watching) return 0;
  torch.device_type = device_type;
  look_for_callers(call_code, step_code);
  torch.next_sequence = reinterpret_cast<uint64_t (*)()>(dlsym(library, "_ZN2at15sequence_number4peekEv"));
  torch.is_grad_enabled = reinterpret_cast<bool (*)()>(dlsym(library, "_ZN3c108GradMode10is_enabledEv"));
  torch.current_node = dlsym(library, "_ZN5torch8autograd16get_current_nodeEv");
  torch.sequence_offset = torch.current_node ? sequence_offset : 0;
  if (!torch.next_sequence || !torch.is_grad_enabled) return 0;
  redirect(library,
           "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE"
           "St8optionalINS1_12MemoryFormatEE",
           torch.empty, empty, maker);
  redirect(library,
           "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetE"
           "NS1_10ScalarTypeE",
           torch.empty_strided, empty_strided, maker);
  for (const char* importer : {"libtorch_cpu.so", "libtorch_python.so"}) {
    redirect(library, "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb", torch.save, save, importer);
  }
  is_watching.store(true, std::memory_order_release);
  return 1;
}

ALLOTRACE_EXPORT uint64_t allotrace_tensor_address(const void* tensor, int device_type) {
  return address_of(tensor, device_type);
}

ALLOTRACE_EXPORT int64_t allotrace_tensor_bytes(const void* tensor) {
  const void* storage = member<const void*>(tensor, kAfterCounts);
  return storage ? member<int64_t>(storage, kStorageBytes) : 0;
}

// Returns the module's number in this recording.
ALLOTRACE_EXPORT int allotrace_name_module(const void* object, const char* name) {
  ModulesRecord record;
  {
    const Lock lock(Recorder::get().mutex());
    Modules::Known& known = state<Modules>(lock).of(object);
    known.is_named = true;
    record.module = known.number;
  }
  add("modules", record, {name});
  return record.module;
}

ALLOTRACE_EXPORT int allotrace_is_module_named(const void* object) {
  return state<Modules>(Lock(Recorder::get().mutex())).of(object).is_named;
}

// The callback of a weak reference: another module may get this one's address.
ALLOTRACE_EXPORT void allotrace_forget_module(const void* object, const void* /* reference */) {
  state<Modules>(Lock(Recorder::get().mutex())).forget(object);
}

}  // namespace allotrace::facts
