// The logging adaptor for RMM.
//
// Every way of reaching a resource, from Python or from C++, goes through CCCL's type-erased resource_ref and
// any_resource, and so through a table of function pointers for the resource's type. We put our functions in those
// tables. The program keeps the very objects it made, and nothing here needs the GIL or RMM's headers.
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <new>
#include <optional>
#include <set>

#include "limits.hpp"
#include "pools.hpp"

namespace allotrace {
namespace {

enum class Role { Stateless, Shared, Prefetches, Limits };

struct Kind {
  const char* type;
  const char* name;
  Role role;
  Memory memory = Memory::Device;
  const char* library = "rmm";
};

// Other adaptors pass their requests on to one of these, which then logs them.
constexpr Kind kKinds[] = {
    {"cuda_memory_resource", "cuda", Role::Stateless},
    {"managed_memory_resource", "managed", Role::Stateless, Memory::Managed},
    {"pinned_host_memory_resource", "pinned", Role::Stateless, Memory::Pinned},
    {"system_memory_resource", "system", Role::Stateless, Memory::Pageable},
    {"sam_headroom_memory_resource", "system", Role::Stateless, Memory::Pageable},
    {"cuda_async_memory_resource", "async", Role::Shared},
    {"cuda_async_view_memory_resource", "async", Role::Shared},
    {"cuda_async_managed_memory_resource", "async", Role::Shared, Memory::Managed},
    {"pool_memory_resource", "pool", Role::Shared},
    {"arena_memory_resource", "arena", Role::Shared},
    {"binning_memory_resource", "binning", Role::Shared},
    {"fixed_size_memory_resource", "fixed", Role::Shared},
    {"prefetch_resource_adaptor", "prefetch", Role::Prefetches},
    {"limiting_resource_adaptor", "limiting", Role::Limits},
};

// cuDF has one of these in a process. It calls its RMM pool directly, so no other table sees its blocks.
constexpr Kind kCudfPinned = {"pinned_pool_with_fallback_memory_resource", "pinned", Role::Stateless, Memory::Pinned,
                              "cudf"};

Name allocate_name("rmm allocate"), deallocate_name("rmm deallocate");
Span librmm;
std::atomic<bool> has_librmm{false};

// Copies of a resource share its state, and the first word of each points there.
uint64_t instance_of(const Kind& kind, const void* resource) {
  return kind.role == Role::Shared ? *static_cast<const uint64_t*>(resource) : 0;
}

int16_t id_of(const Kind& kind, const void* resource) {
  return Recorder::get().pool(kind.library, kind.name, instance_of(kind, resource));
}

// Of the resource that the program itself calls, which is mostly the one that it called last.
int16_t pool_of(Thread& thread, const Kind& kind, const void* resource) {
  const uint64_t instance = instance_of(kind, resource);
  if (thread.rmm.kind != kind.type || thread.rmm.instance != instance) {
    thread.rmm.pool = id_of(kind, resource);
    thread.rmm.kind = kind.type, thread.rmm.instance = instance;
  }
  return thread.rmm.pool;
}

// A pool takes its first slab in its constructor and returns them all in its destructor, outside any of our hooks.
// Returns the kind of pool that `caller` is part of, if any.
const char* pool_code_at(const void* caller) {
  if (!has_librmm.load(std::memory_order_acquire) || !librmm.holds(reinterpret_cast<uintptr_t>(caller))) return nullptr;
  thread_local std::pair<const void*, const char*> recent[16];
  auto& entry = recent[mix(0, reinterpret_cast<uint64_t>(caller)) % std::size(recent)];
  if (Dl_info info; entry.first != caller) {
    const std::string_view symbol = dladdr(caller, &info) && info.dli_sname ? info.dli_sname : "";
    const auto has = [&](const char* part) { return symbol.find(part) != symbol.npos; };
    entry = {caller, has("pool_memory_resource") ? "pool"
                     : has("fixed_size_")        ? "fixed"
                     : has("arena")              ? "arena"
                                                 : nullptr};
  }
  return entry.second;
}

struct Counted {
  explicit Counted(int& count) : count(++count) {}
  ~Counted() { --count; }
  int& count;
};

bool is_pool(std::string_view kind) { return kind == "pool" || kind == "arena"; }

bool is_adaptor(const Kind& kind) { return kind.role == Role::Prefetches || kind.role == Role::Limits; }

// Lives while a resource of this kind is at work. Its CUDA calls, and what it asks of other resources, are `pool`'s.
class AtWork {
 public:
  AtWork(Thread& thread, std::string_view kind, int16_t pool)
      : thread_(thread), depth_(thread.rmm.depth), within_(pool), outer_(thread.rmm.is_in_pool) {
    thread.rmm.is_in_pool = is_pool(kind);
  }
  ~AtWork() { thread_.rmm.is_in_pool = outer_; }

 private:
  Thread& thread_;
  const Counted depth_;
  const Within within_;
  const bool outer_;
};

struct Request {
  const Kind& kind;
  const void *resource, *caller, *stream;
  size_t size;
};

// The slabs that pools took in their constructors. A destructor that was inlined into another binary cannot be told by
// its code, but what it gives back, and to which resource, can.
class LentSlabs {
 public:
  static void add(const Request& request, const void* slab, const char* owner) {
    lenders_ |= bit(request);
    state<Slabs>(Lock(Recorder::get().mutex()))[{lender(request), slab}] = owner;
  }

  // The kind of pool that took this slab from this resource, if any.
  static const char* take(const Request& request, const void* slab) {
    if (!(lenders_.load(std::memory_order_relaxed) & bit(request))) return nullptr;
    const auto entry = state<Slabs>(Lock(Recorder::get().mutex())).extract({lender(request), slab});
    return entry ? entry.mapped() : nullptr;
  }

 private:
  struct Slabs : std::map<std::pair<uint64_t, const void*>, const char*> {};

  static uint64_t lender(const Request& request) {
    return mix(mix(0, reinterpret_cast<uint64_t>(&request.kind)), instance_of(request.kind, request.resource));
  }
  static uint64_t bit(const Request& request) { return uint64_t{1} << lender(request) % 61; }

  static inline std::atomic<uint64_t> lenders_{0};  // spares the other resources the lock
};

// Runs `forward`, which returns the block's address or throws, and logs the request as one to `pool`.
// `is_first_failure` says whether a failure has yet to be logged.
template <class Forward, class IsFirstFailure>
void* log_allocation(Thread& thread, const Request& request, int16_t pool, Forward forward,
                     IsFirstFailure is_first_failure) {
  const Kind& kind = request.kind;
  const auto log = [&](void* block, int result) {
    hook([&](Thread&) {
      const auto address = reinterpret_cast<uint64_t>(block);
      log_pool_alloc(thread, {pool, allocate_name, address, request.size, request.stream, kind.memory}, result);
    });
  };
  try {
    if (kind.role == Role::Limits) return forward();
    void* block = (AtWork(thread, kind.name, pool), forward());
    log(block, 0);
    return block;
  } catch (const std::bad_alloc&) {
    if (is_first_failure()) log(nullptr, 2);
    throw;
  } catch (...) {
    if (is_first_failure()) log(nullptr, 999);
    throw;
  }
}

template <class Forward>
void log_free(Thread& thread, const Request& request, int16_t pool, void* block, Forward forward) {
  Event event;
  hook([&](Thread&) {
    const auto address = reinterpret_cast<uint64_t>(block);
    begin_pool_event(thread, event, Op::Free, {pool, deallocate_name, address, request.size, request.stream});
  });
  AtWork(thread, request.kind.name, pool), forward();
  Recorder::get().finish(event, 0, thread.epoch);
}

// One pool's slab is a block of the pool under it. Any other resource that is asked by another is a part of that one.
bool is_for_slab(const Thread& thread, const Kind& kind) { return thread.rmm.is_in_pool && is_pool(kind.name); }

template <class Forward>
auto pass_on(Thread& thread, const Kind& kind, Forward forward) {
  if (is_adaptor(kind)) return forward();
  return AtWork(thread, "", thread.within), forward();
}

template <class Forward>
void* allocate_upstream(Thread& thread, const Request& request, Forward forward) {
  const bool is_slab = is_for_slab(thread, request.kind);
  std::optional<limits::SlabRequest> own_limits;
  if (is_slab) own_limits.emplace();
  const limits::RmmResource passing(request.kind.name, request.resource, true);
  if (!is_slab) return pass_on(thread, request.kind, forward);
  void* slab = log_allocation(thread, request, id_of(request.kind, request.resource), forward, [] { return true; });
  thread.took_slab = true;
  return slab;
}

template <class Forward>
void deallocate_upstream(Thread& thread, const Request& request, void* block, Forward forward) {
  is_for_slab(thread, request.kind) ? log_free(thread, request, id_of(request.kind, request.resource), block, forward)
                                    : pass_on(thread, request.kind, forward);
}

template <class Forward>
void* allocate(const Request& request, Forward forward) {
  if (!Recorder::get().is_on()) return forward();
  Thread& thread = Thread::get();
  if (thread.rmm.depth) return allocate_upstream(thread, request, forward);
  const Kind& kind = request.kind;
  if (const char* owner = kind.role == Role::Prefetches ? nullptr : pool_code_at(request.caller)) {
    const int16_t pool = Recorder::get().pool("rmm", owner);
    void* slab = (AtWork(thread, owner, pool), allocate_upstream(thread, request, forward));
    hook([&](Thread&) { LentSlabs::add(request, slab, owner); });
    return slab;
  }
  const limits::RmmResource passing(kind.name, request.resource, false);
  if (kind.role == Role::Prefetches) return Counted(thread.rmm.prefetching), forward();
  const auto is_first_failure = [&, before = thread.rmm.failures] { return thread.rmm.failures++ == before; };
  return log_allocation(thread, request, pool_of(thread, kind, request.resource), forward, is_first_failure);
}

template <class Forward>
void deallocate(const Request& request, void* block, Forward forward) {
  if (!Recorder::get().is_on()) return forward();
  Thread& thread = Thread::get();
  const char* const borrower = LentSlabs::take(request, block);
  if (thread.rmm.depth) return deallocate_upstream(thread, request, block, forward);
  if (!borrower && is_adaptor(request.kind)) return forward();
  if (const char* owner = borrower ? borrower : pool_code_at(request.caller)) {
    const AtWork at_work(thread, owner, Recorder::get().pool("rmm", owner));
    return deallocate_upstream(thread, request, block, forward);
  }
  log_free(thread, request, pool_of(thread, request.kind, request.resource), block, forward);
}

// A table's entry has no room for data, so each function that we replace gets a replacement of its own.
constexpr size_t kMaxHooks = 192;

struct Hook {
  const Kind* kind;
  uintptr_t allocate, deallocate;
} hooks[kMaxHooks];

// `Stream` is one pointer for the stream-ordered functions, and nothing for the synchronous ones.
template <class... Stream>
struct Replacements {
  static const void* handle(const void* stream = nullptr) { return stream; }

  ALLOTRACE_APART static void* allocate_with(const Hook& hook, const void* caller, void* resource, Stream... stream,
                                             size_t size, size_t alignment) {
    const auto original = reinterpret_cast<void* (*)(void*, Stream..., size_t, size_t)>(hook.allocate);
    return allocate({*hook.kind, resource, caller, handle(stream...), size},
                    [&] { return original(resource, stream..., size, alignment); });
  }

  ALLOTRACE_APART static void deallocate_with(const Hook& hook, const void* caller, void* resource, Stream... stream,
                                              void* block, size_t size, size_t alignment) {
    const auto original = reinterpret_cast<void (*)(void*, Stream..., void*, size_t, size_t)>(hook.deallocate);
    deallocate({*hook.kind, resource, caller, handle(stream...), size}, block,
               [&] { original(resource, stream..., block, size, alignment); });
  }

  template <size_t N>
  static void* allocate_entry(void* resource, Stream... stream, size_t size, size_t alignment) {
    return allocate_with(hooks[N], __builtin_return_address(0), resource, stream..., size, alignment);
  }

  template <size_t N>
  static void deallocate_entry(void* resource, Stream... stream, void* block, size_t size, size_t alignment) {
    deallocate_with(hooks[N], __builtin_return_address(0), resource, stream..., block, size, alignment);
  }

  template <size_t... N>
  static std::pair<uintptr_t, uintptr_t> entries(size_t index, std::index_sequence<N...>) {
    const std::pair<uintptr_t, uintptr_t> all[] = {
        {reinterpret_cast<uintptr_t>(&allocate_entry<N>), reinterpret_cast<uintptr_t>(&deallocate_entry<N>)}...};
    return all[index];
  }
};

// CCCL begins every table with a version, a kind, a count and this cookie, and then the table's own type_info.
// A type's tables lie together, after one that leads to the type_info of the resource.
constexpr uint32_t kCookie = 0xDEADBEEF;
constexpr size_t kTableType = 1, kFirstFunction = 2, kObjectInfo = 3;

// These names spell out the functions' signatures, so a table that matches is one that we can call.
constexpr std::string_view kAsyncTable = "__ibasic_async_resourceIJEEEJXadL_ZNS3_16__allocate_async";
constexpr std::string_view kAsyncSignatures[] = {"10stream_refEmmEE", "PvmmEEEEE"};
constexpr std::string_view kSyncTable = "__ibasic_resourceIJEEEJXadL_ZNS3_18__allocate_sync_fn";

uintptr_t word_at(uintptr_t address) {
  uintptr_t word = 0;
  return peek(address, &word, sizeof word) ? word : 0;
}

std::string type_name(uintptr_t type_info) { return peek_string(word_at(type_info + sizeof(void*))); }

// Whether a mangled type is the kind's class, with these namespaces outermost and innermost.
bool is_class(const std::string& type, const char* outer, const char* inner, const Kind& kind) {
  const std::string end = inner + std::to_string(std::strlen(kind.type)) + kind.type + "E";
  const size_t at = type.rfind(end);
  return type.rfind(outer, 0) == 0 && at != type.npos && at + end.size() == type.size();
}

// RMM's are rmm::mr::NAME, with or without a namespace for the release in between.
const Kind* kind_named(const std::string& type) {
  // GCC puts a star before a type in an anonymous namespace.
  if (is_class(type, "*N4cudf", "_GLOBAL__N_1", kCudfPinned)) return &kCudfPinned;
  for (const Kind& kind : kKinds) {
    if (is_class(type, "N3rmm", "2mr", kind)) {
      limits::learn_rmm_type(type);
      return &kind;
    }
  }
  return nullptr;
}

// Up to 26.04, resources were also reached through this virtual base class, and we would see only half their calls.
constexpr const char* kOldBaseClass = "_ZTIN3rmm2mr22device_memory_resourceE";

class Scanner {
 public:
  bool has_pool() const { return has_pool_; }

  void scan_new_modules() {
    const uint64_t count = load_count();
    if (count == loads_seen_.load(std::memory_order_relaxed) || scanning_.exchange(true)) return;
    const std::vector<Module> modules = loaded_modules();
    for (const Module& module : modules) {
      // Only librmm is asked: cuDF links nvCOMP, which carries an old RMM of its own.
      void* handle = !has_librmm && module.file_name().rfind("librmm", 0) == 0 ? module.pin() : nullptr;
      if (handle && !dlsym(handle, kOldBaseClass)) librmm = module.whole, has_librmm = true;
    }
    for (const Module& module : modules) {
      if (!has_librmm || !seen_.emplace(module.base, module.path).second) continue;
      if ((module.whole.start != librmm.start && !module.needs("librmm")) || !module.pin()) continue;
      // The tables are constant. Looking further would page in cuDF's hundreds of megabytes of kernels.
      for (const Span& span : module.relro.end ? std::vector{module.relro} : module.writable) scan(module, span);
    }
    loads_seen_ = count;
    scanning_ = false;
  }

 private:
  __attribute__((no_sanitize("address"))) void scan(const Module& module, const Span& span) {
    const Kind* kind = nullptr;
    auto* const end = reinterpret_cast<uintptr_t*>(span.end & -8) - (kObjectInfo + 1);
    for (auto* table = reinterpret_cast<uintptr_t*>((span.start + 7) & -8); table <= end; ++table) {
      if (*table >> 32 != kCookie) continue;
      const std::string name = type_name(table[kTableType]);
      const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
      if (has("6__rttiE")) {
        kind = kind_named(type_name(word_at(table[kObjectInfo] + sizeof(void*))));
      } else if (kind && has(kAsyncTable) && has(kAsyncSignatures[0]) && has(kAsyncSignatures[1])) {
        replace<const void*>(module, *kind, table + kFirstFunction);
      } else if (kind && has(kSyncTable)) {
        replace<>(module, *kind, table + kFirstFunction);
      }
    }
  }

  template <class... Stream>
  void replace(const Module& module, const Kind& kind, uintptr_t* functions) {
    size_t index = 0;
    while (index < used_ && (hooks[index].allocate != functions[0] || hooks[index].kind != &kind)) ++index;
    if (index == kMaxHooks) return Recorder::get().notice("too many RMM resource types; some are not recorded.");
    if (index == used_) hooks[used_++] = {&kind, functions[0], functions[1]};
    const auto [allocate, deallocate] = Replacements<Stream...>::entries(index, std::make_index_sequence<kMaxHooks>());
    if (patch(module, functions, allocate) && patch(module, functions + 1, deallocate)) {
      if (kind.name == std::string_view("pool")) has_pool_ = true;
    }
  }

  std::atomic<uint64_t> loads_seen_{0};
  std::atomic<bool> scanning_{false}, has_pool_{false};
  std::set<std::pair<uintptr_t, std::string>> seen_;
  size_t used_ = 0;
};

}  // namespace

bool look_for_new_resources() {
  static Scanner* const scanner = new Scanner;
  scanner->scan_new_modules();
  return scanner->has_pool();
}

}  // namespace allotrace
