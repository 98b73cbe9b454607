#include "limits.hpp"

#include <cmath>
#include <cstring>
#include <map>

#include "cupy.hpp"
#include "recorder/cuda/driver.hpp"

namespace allotrace::limits {
namespace {

// Facts that have not changed are repeated this seldom, so that a trace whose start a size cap drops still has them.
constexpr int64_t kPeriod = 100'000'000;  // ns
constexpr int64_t kNoLimit = PoolLimitsRecord().max_bytes;
constexpr uint64_t kRmmAlignment = 256;

thread_local Pending pending;

template <class Record>
void add(const char* table, const Record& record, const Event& event) {
  Recorder::get().add_record(table, {reinterpret_cast<const char*>(&record), sizeof record}, {}, event.time);
}

struct Torch {
  int16_t pool;
  void* allocator;
  double (*fraction)(void* allocator, int8_t device);

  int64_t limit(int device) const {
    const RelaxedCapture relaxed;  // older releases ask CUDA for the card's size
    const double share = fraction(allocator, device);
    size_t total = 0;
    return share >= 1 || driver().cuDeviceTotalMem_v2(&total, device) ? kNoLimit : std::llround(share * total);
  }
};

// Calls nothing but compiled code, since Python's own could switch threads or take a signal that was the program's.
struct CuPy {
  int16_t pool;
  PyObject* get_allocator;

  int64_t limit() const {
    static const auto fetch = reinterpret_cast<decltype(&PyErr_Fetch)>(dlsym(RTLD_DEFAULT, "PyErr_Fetch"));
    static const auto restore = reinterpret_cast<decltype(&PyErr_Restore)>(dlsym(RTLD_DEFAULT, "PyErr_Restore"));
    static PyObject* const owner = cupy::python->PyUnicode_InternFromString("__self__");
    static PyObject* const get_limit = cupy::python->PyUnicode_InternFromString("get_limit");
    PyObject *type, *value, *traceback;
    fetch(&type, &value, &traceback);  // a failed request's exception is on its way to the program
    PyObject* found = cupy::python->PyObject_CallNoArgs(get_allocator);
    for (PyObject* name : {owner, get_limit, static_cast<PyObject*>(nullptr)}) {
      if (!found) break;
      PyObject* next = name ? cupy::python->PyObject_GetAttr(found, name) : cupy::python->PyObject_CallNoArgs(found);
      cupy::python->Py_DecRef(std::exchange(found, next));
    }
    const int64_t bytes = cupy::python->word(found).value_or(0);
    restore(type, value, traceback);
    return bytes > 0 ? bytes : kNoLimit;
  }
};

struct Rmm {
  size_t (*adaptor_limit)(const void* adaptor);
  size_t (*pool_size)(const void* pool);
  size_t (*inner_size)(const void* inner);
  size_t (*size_to_grow)(const void* inner, size_t request);

  // A pool does not tell its maximum. But with one, it would grow by half of what is left, and never by too much.
  int64_t maximum(const void* pool) const {
    const void* inner = *static_cast<const void* const*>(pool);
    const size_t size = pool_size(pool);
    if (inner_size(inner) != size || size_to_grow(inner, size_t{1} << 62)) return kNoLimit;
    return (size + 2 * size_to_grow(inner, 0)) / kRmmAlignment * kRmmAlignment;
  }
};

std::atomic<const Torch*> torch{nullptr};
std::atomic<const CuPy*> cupy_pools{nullptr};
std::atomic<const Rmm*> rmm{nullptr};

// Nothing for a pool that cannot be asked.
std::optional<PoolLimitsRecord> ask(const Event& event) {
  PoolLimitsRecord limits;
  const Torch* const pytorch = torch;
  const CuPy* const pools = cupy_pools;
  if (pytorch && event.pool == pytorch->pool) {
    try {
      limits.max_bytes = pytorch->limit(event.device);
    } catch (const std::exception&) {
      return std::nullopt;
    }
  } else if (pools && event.pool == pools->pool) {
    limits.max_bytes = pools->limit();
  } else if (pending.rmm_depth && rmm.load()) {
    limits = pending.rmm;
    if (pending.rmm_pool) limits.max_bytes = rmm.load()->maximum(pending.rmm_pool);
  } else {
    return std::nullopt;
  }
  return limits;
}

struct Written : std::map<std::pair<int16_t, int16_t>, std::pair<PoolLimitsRecord, int64_t>> {};
struct Sampled : std::map<int16_t, int64_t> {};

bool is_news(const PoolLimitsRecord& limits, const Event& event) {
  const Lock lock(Recorder::get().mutex());
  const auto [entry, is_first] = state<Written>(lock).try_emplace({int16_t{event.pool}, int16_t{event.device}});
  auto& [last, time] = entry->second;
  if (!is_first && !event.result && event.time - time < kPeriod && !std::memcmp(&last, &limits, sizeof last)) {
    return false;
  }
  last = limits, time = event.time;
  return true;
}

bool is_sample_due(const Event& event) {
  const Lock lock(Recorder::get().mutex());
  const auto [entry, is_first] = state<Sampled>(lock).try_emplace(int16_t{event.device});
  if (!is_first && event.time - entry->second < kPeriod) return false;
  entry->second = event.time;
  return true;
}

ALLOTRACE_COLD void sample(const Event& event) {
  if (!is_sample_due(event)) return;
  DeviceMemoryRecord record;
  if ((record.free_bytes = free_bytes())) add("device_memory", record, event);
}

ALLOTRACE_COLD void note_room(const Event& event) {
  if (!event.result && event.device == Thread::get().device) sample(event);
  if (const auto limits = ask(event); limits && is_news(*limits, event)) add("pool_limits", *limits, event);
}

int64_t lower(int64_t limit, uint64_t other) {
  return other >> 62 || (limit != kNoLimit && limit < int64_t(other)) ? limit : other;
}

}  // namespace

void after_call(Thread& thread, const Event& event) {
  const bool takes_memory =
      event.op == Op::Alloc && (event.memory == Memory::Device || event.memory == Memory::Managed);
  if (takes_memory && event.within) thread.took_slab = true;
  // These calls are slow as it is. While a range is being mapped, some of its pages are in no block yet.
  const bool is_wait = event.op == Op::DeviceSync || event.op == Op::StreamSync;
  if (is_wait || (takes_memory && !(event.flags & flag::Virtual))) sample(event);
}

void after_request(Thread& thread, const Event& event) {
  const bool took_slab = std::exchange(thread.took_slab, false);
  if (took_slab || event.result) note_room(event);
}

void learn_rmm_type(const std::string& name) {
  const size_t end = name.rfind("2mr");
  if (rmm.load() || end == name.npos) return;
  for (const Module& module : loaded_modules()) {
    void* library = module.file_name().rfind("librmm", 0) == 0 ? module.pin() : nullptr;
    if (!library) continue;
    Rmm found;
    const auto find = [&](auto& function, const char* rest) {
      const std::string symbol = "_ZNK" + name.substr(1, end + 2) + rest;
      return function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, symbol.c_str()));
    };
    if (find(found.adaptor_limit, "25limiting_resource_adaptor20get_allocation_limitEv") &&
        find(found.pool_size, "20pool_memory_resource9pool_sizeEv") &&
        find(found.inner_size, "6detail25pool_memory_resource_impl9pool_sizeEv") &&
        find(found.size_to_grow, "6detail25pool_memory_resource_impl12size_to_growEm")) {
      rmm = new Rmm(found);
    }
  }
}

RmmResource::RmmResource(const char* kind, const void* resource, bool is_upstream) {
  Pending& now = pending;
  if (!now.rmm_depth++) now.rmm = {}, now.rmm_pool = nullptr;
  const Rmm* const functions = rmm.load(std::memory_order_acquire);
  if (!functions) return;
  if (!std::strcmp(kind, "pool") && !now.rmm_pool) now.rmm_pool = resource;
  if (std::strcmp(kind, "limiting")) return;
  const uint64_t limit = functions->adaptor_limit(resource);
  if (is_upstream) {
    now.rmm.upstream_bytes = lower(now.rmm.upstream_bytes, limit);
  } else {
    now.rmm.live_bytes = lower(now.rmm.live_bytes, limit);
  }
}

RmmResource::~RmmResource() { --pending.rmm_depth; }

SlabRequest::SlabRequest() : borrowers_(std::exchange(pending, {})) {}

SlabRequest::~SlabRequest() { pending = borrowers_; }

// `fraction` is the native allocator's getMemoryFraction.
ALLOTRACE_EXPORT void allotrace_ask_torch_for_limit(void* allocator, double (*fraction)(void*, int8_t)) {
  torch = new Torch{Recorder::get().pool("torch", "device"), allocator, fraction};
}

ALLOTRACE_EXPORT void allotrace_ask_cupy_for_limit(PyObject* get_allocator) {
  if (!cupy::python) return;
  cupy::python->Py_IncRef(get_allocator);
  cupy_pools = new CuPy{Recorder::get().pool("cupy", "device"), get_allocator};
}

}  // namespace allotrace::limits
