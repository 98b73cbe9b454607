// Named ranges, from allotrace.mark and from every domain of NVTX, and the names that NVTX gives streams and events.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <unordered_set>

#include "recorder/facts/facts.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace {
namespace {

// A domain's handle is its name, and null is the default domain.
using Domain = const char*;

void mark(const char* label, int64_t id, bool begins, Domain domain) {
  hook([&](Thread& thread) {
    if (!Recorder::get().takes_marks(Lock(Recorder::get().mutex()))) return;
    Event event;
    init_event(event, thread, begins ? Op::MarkBegin : Op::MarkEnd);
    // Libraries mark thousands of ranges, and the events inside them have stacks.
    if (!domain) event.stack = capture_stack(thread, Native::IfNoPython);
    event.value = id;
    event.result = 0;
    {
      const Lock lock(Recorder::get().mutex());
      event.label = Recorder::get().id_of(label, lock);
      if (thread.epoch == Recorder::get().epoch()) Recorder::get().write(event, lock);
    }
    if (domain && begins) facts::add("domains", DomainsRecord{}, {domain}, event.time);
  });
}

std::atomic<int64_t> last_id{0};  // counts down, to stay clear of allotrace.mark's ids

struct Range {
  std::string label;
  Domain domain;
};

struct StartedRanges : std::unordered_map<int64_t, Range> {};

const char* text_of(const nvtxEventAttributes_t* attributes) {
  const int type = attributes ? attributes->messageType : NVTX_MESSAGE_UNKNOWN;
  // A registered string's handle is the text itself; see intern.
  return type == NVTX_MESSAGE_TYPE_ASCII || type == NVTX_MESSAGE_TYPE_REGISTERED ? attributes->message.ascii : nullptr;
}

int push_in(Domain domain, const char* text) {
  auto& ranges = Thread::get().pushed_ranges[domain];
  const auto& [label, id] = ranges.emplace_back(text ? text : "range", --last_id);
  mark(label.c_str(), id, true, domain);
  return ranges.size() - 1;
}

int pop_in(Domain domain) {
  auto& ranges = Thread::get().pushed_ranges[domain];
  if (ranges.empty()) return -1;
  mark(ranges.back().first.c_str(), ranges.back().second, false, domain);
  ranges.pop_back();
  return ranges.size();
}

nvtxRangeId_t start_in(Domain domain, const char* text) {
  const int64_t id = --last_id;
  mark(text ? text : "range", id, true, domain);
  state<StartedRanges>(Lock(Recorder::get().mutex())).emplace(id, Range{text ? text : "range", domain});
  return -id;
}

void end(nvtxRangeId_t range) {
  const auto started = state<StartedRanges>(Lock(Recorder::get().mutex())).extract(-range);
  if (started) mark(started.mapped().label.c_str(), started.key(), false, started.mapped().domain);
}

template <bool kIsEvent>
void name_handle(const void* handle, const char* name) {
  HandleNamesRecord record;
  record.handle = reinterpret_cast<uint64_t>(handle);
  record.is_event = kIsEvent;
  if (name) hook([&](Thread&) { facts::add("handle_names", record, {name}); });
}

const char* intern(const char* text) {
  static auto* const texts = new std::unordered_set<std::string>;
  const Lock lock(Recorder::get().mutex());
  return texts->emplace(text ? text : "").first->c_str();
}

struct Table {
  Table(const NvtxExportTableCallbacks& callbacks, NvtxCallbackModule module) {
    callbacks.GetModuleFunctionTable(module, &slots, &size);
  }

  template <class Function>
  void set(unsigned id, Function* function) {
    if (slots && id < size && slots[id]) *slots[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  }

  NvtxFunctionTable slots = nullptr;
  unsigned size = 0;
};

}  // namespace

ALLOTRACE_EXPORT void allotrace_mark(const char* label, int64_t id, int begins) { mark(label, id, begins, nullptr); }

// Each library that uses NVTX calls this once, because NVTX_INJECTION64_PATH names us.
ALLOTRACE_EXPORT int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  using Attributes = const nvtxEventAttributes_t*;
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  start_if_asked();
  if (!callbacks) return 0;
  Table core(*callbacks, NVTX_CB_MODULE_CORE), domains(*callbacks, NVTX_CB_MODULE_CORE2);
  core.set(NVTX_CBID_CORE_RangePushA, +[](const char* text) { return push_in(nullptr, text); });
  core.set(NVTX_CBID_CORE_RangePushW, +[](const wchar_t*) { return push_in(nullptr, nullptr); });
  core.set(NVTX_CBID_CORE_RangePushEx, +[](Attributes a) { return push_in(nullptr, text_of(a)); });
  core.set(NVTX_CBID_CORE_RangePop, +[] { return pop_in(nullptr); });
  core.set(NVTX_CBID_CORE_RangeStartA, +[](const char* text) { return start_in(nullptr, text); });
  core.set(NVTX_CBID_CORE_RangeStartEx, +[](Attributes a) { return start_in(nullptr, text_of(a)); });
  core.set(NVTX_CBID_CORE_RangeEnd, end);
  domains.set(NVTX_CBID_CORE2_DomainRangePushEx, +[](Domain d, Attributes a) { return push_in(d, text_of(a)); });
  domains.set(NVTX_CBID_CORE2_DomainRangePop, pop_in);
  domains.set(NVTX_CBID_CORE2_DomainRangeStartEx, +[](Domain d, Attributes a) { return start_in(d, text_of(a)); });
  domains.set(NVTX_CBID_CORE2_DomainRangeEnd, +[](Domain, nvtxRangeId_t range) { range ? end(range) : void(); });
  domains.set(NVTX_CBID_CORE2_DomainRegisterStringA, +[](Domain, const char* text) { return intern(text); });
  domains.set(NVTX_CBID_CORE2_DomainCreateA, +[](const char* name) { return name ? intern(name) : nullptr; });
  domains.set(NVTX_CBID_CORE2_DomainCreateW, +[](const wchar_t* name) { return name ? intern("domain") : nullptr; });
  Table driver(*callbacks, NVTX_CB_MODULE_CUDA), runtime(*callbacks, NVTX_CB_MODULE_CUDART);
  driver.set(NVTX_CBID_CUDA_NameCuStreamA, name_handle<false>);
  driver.set(NVTX_CBID_CUDA_NameCuEventA, name_handle<true>);
  runtime.set(NVTX_CBID_CUDART_NameCudaStreamA, name_handle<false>);
  runtime.set(NVTX_CBID_CUDART_NameCudaEventA, name_handle<true>);
  return 1;
}

}  // namespace allotrace
