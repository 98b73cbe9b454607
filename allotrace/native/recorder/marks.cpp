// Named ranges: those of allotrace.mark, and those of NVTX's default domain. Libraries put thousands of their own in
// named domains, and those would bury the user's.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <unordered_set>

#include "recorder/stacks/frames.hpp"

namespace allotrace {

ALLOTRACE_EXPORT void allotrace_mark(const char* label, int64_t id, int begins) {
  hook([&](Thread& thread) {
    if (!Recorder::get().takes_marks(Lock(Recorder::get().mutex()))) return;
    Event event;
    init_event(event, thread, begins ? Op::MarkBegin : Op::MarkEnd);
    event.stack = capture_stack(thread, Native::IfNoPython);
    event.value = id;
    event.result = 0;
    const Lock lock(Recorder::get().mutex());
    event.label = Recorder::get().id_of(label, lock);
    if (thread.epoch == Recorder::get().epoch()) Recorder::get().write(event, lock);
  });
}

namespace {

std::atomic<int64_t> last_id{0};  // counts down, to stay clear of allotrace.mark's ids

struct StartedRanges : std::unordered_map<int64_t, std::string> {};

const char* text_of(const nvtxEventAttributes_t* attributes) {
  const int type = attributes ? attributes->messageType : NVTX_MESSAGE_UNKNOWN;
  // A registered string's handle is the text itself; see register_string.
  return type == NVTX_MESSAGE_TYPE_ASCII || type == NVTX_MESSAGE_TYPE_REGISTERED ? attributes->message.ascii : nullptr;
}

int push(const char* text) {
  auto& ranges = Thread::get().pushed_ranges;
  const auto& [label, id] = ranges.emplace_back(text ? text : "range", --last_id);
  allotrace_mark(label.c_str(), id, true);
  return ranges.size() - 1;
}

int pop() {
  auto& ranges = Thread::get().pushed_ranges;
  if (ranges.empty()) return -1;
  allotrace_mark(ranges.back().first.c_str(), ranges.back().second, false);
  ranges.pop_back();
  return ranges.size();
}

nvtxRangeId_t start(const char* text) {
  const int64_t id = --last_id;
  allotrace_mark(text ? text : "range", id, true);
  state<StartedRanges>(Lock(Recorder::get().mutex())).emplace(id, text ? text : "range");
  return -id;
}

void end(nvtxRangeId_t range) {
  const auto started = state<StartedRanges>(Lock(Recorder::get().mutex())).extract(-range);
  if (started) allotrace_mark(started.mapped().c_str(), started.key(), false);
}

const char* register_string(nvtxDomainHandle_t, const char* text) {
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

// Each library that uses NVTX calls this once, because NVTX_INJECTION64_PATH names us.
ALLOTRACE_EXPORT int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  using Attributes = const nvtxEventAttributes_t*;
  using Domain = nvtxDomainHandle_t;
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  start_if_asked();
  if (!callbacks) return 0;
  Table core(*callbacks, NVTX_CB_MODULE_CORE), domains(*callbacks, NVTX_CB_MODULE_CORE2);
  core.set(NVTX_CBID_CORE_RangePushA, push);
  core.set(NVTX_CBID_CORE_RangePushW, +[](const wchar_t*) { return push(nullptr); });
  core.set(NVTX_CBID_CORE_RangePushEx, +[](Attributes a) { return push(text_of(a)); });
  core.set(NVTX_CBID_CORE_RangePop, pop);
  core.set(NVTX_CBID_CORE_RangeStartA, start);
  core.set(NVTX_CBID_CORE_RangeStartEx, +[](Attributes a) { return start(text_of(a)); });
  core.set(NVTX_CBID_CORE_RangeEnd, end);
  domains.set(NVTX_CBID_CORE2_DomainRangePushEx, +[](Domain d, Attributes a) { return d ? 0 : push(text_of(a)); });
  domains.set(NVTX_CBID_CORE2_DomainRangePop, +[](Domain d) { return d ? 0 : pop(); });
  domains.set(NVTX_CBID_CORE2_DomainRangeStartEx, +[](Domain d, Attributes a) { return d ? 0 : start(text_of(a)); });
  domains.set(NVTX_CBID_CORE2_DomainRangeEnd, +[](Domain, nvtxRangeId_t range) { range ? end(range) : void(); });
  domains.set(NVTX_CBID_CORE2_DomainRegisterStringA, register_string);
  // A null handle is the default domain, so a named one must get some other.
  const auto create_domain = +[](const char* name) { return name ? static_cast<void*>(&last_id) : nullptr; };
  domains.set(NVTX_CBID_CORE2_DomainCreateA, create_domain);
  domains.set(NVTX_CBID_CORE2_DomainCreateW, create_domain);
  return 1;
}

}  // namespace allotrace
