// A call is written as it begins, so that a crash inside it loses nothing, and completed when it returns. Frees and
// destroys thereby come before the reuse of their address or handle; allocations and creates are moved to the end.
#include "callbacks.hpp"

#include "cupti.hpp"
#include "recorder/adaptors/limits.hpp"
#include "recorder/adaptors/pools.hpp"
#include "recorder/deep/deep.hpp"
#include "recorder/kernels/kernels.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace {
namespace {

OpenCall* runtime_call_around(Thread& thread, const OpenCall& call) {
  OpenCall& outermost = thread.calls[0];
  return &outermost != &call && thread.depth && outermost.api->is_runtime ? &outermost : nullptr;
}

// The calls that an allocator makes for itself.
bool may_be_allocator_call(Op op) {
  return op == Op::Alloc || op == Op::Free || op == Op::Virtual || (op >= Op::EventCreate && op <= Op::EventQuery);
}

// Gives a call's events their stack, name and allocator. A runtime call and its driver call share one stack.
void attribute(Thread& thread, OpenCall& call, bool failed) {
  OpenCall* const around = runtime_call_around(thread, call);
  OpenCall& owner = around ? *around : call;
  const Op op = call.events[0].op;
  const bool wants_native = failed || op == Op::Alloc || (op == Op::Copy && deep::is_enabled());
  const Generation generation = Recorder::get().generation();
  if (!owner.has_stack || owner.stack_generation != generation || (wants_native && !owner.has_native_frames)) {
    const bool find_allocator = !thread.within && may_be_allocator_call(op) && has_allocator_code();
    const NativePath* native = find_allocator ? &native_path(thread) : nullptr;
    owner.within = native ? allocator_in(*native) : active_allocator(thread);
    owner.stack = capture_stack(thread, wants_native ? Native::Always : Native::IfNoPython, native);
    owner.has_stack = true;
    owner.stack_generation = generation;
    owner.has_native_frames = wants_native;
  }
  const int32_t name = Recorder::get().id_of(owner.api->name);
  for (size_t i = 0; i < call.count; ++i) {
    Event& event = call.events[i];
    event.stack = owner.stack;
    event.within = owner.within;
    event.name = name;
    if (owner.api->is_runtime) event.flags |= flag::Runtime;
  }
}

void write_all(Thread& thread, OpenCall& call) {
  for (size_t i = 0; i < call.count; ++i) Recorder::get().write(call.events[i], thread.epoch);
}

void begin(Thread& thread, OpenCall& call) {
  // A completion that follows other calls has waited for them, and gets an event of its own.
  thread.torch_free.place.clear();
  attribute(thread, call, false);
  if (call.events[0].op == Op::EventRecord && call.events[0].within) note_allocators_record();
  // The driver's events stand for the runtime call from here on.
  if (OpenCall* around = runtime_call_around(thread, call); around && around->count) {
    std::swap(call.events[0].place, around->events[0].place);
    call.events[0].time = around->events[0].time;
    around->count = 0;
  }
  write_all(thread, call);
}

// A thread that spins on a query would fill the disk, so only the first of a run of "not ready" is kept.
bool is_spinning(Thread& thread, const OpenCall& call, int result) {
  const Event& event = call.events[0];
  const std::pair query(event.op, event.op == Op::EventQuery ? event.cuda_event : event.stream);
  const bool again = result == CUDA_ERROR_NOT_READY && thread.spinning_query == query;
  thread.spinning_query = result == CUDA_ERROR_NOT_READY ? query : std::pair(Op::Call, kNone);
  return again;
}

ALLOTRACE_COLD void fail(Thread& thread, OpenCall& call, const CUpti_CallbackData& data, int result) {
  if (!call.count) {
    track_context(thread, data.context);
    Call(thread, call, false, nullptr).add(Op::Call);
  }
  attribute(thread, call, true);
  Event& event = call.events[0];
  if (event.op == Op::Alloc) event.value = result == CUDA_ERROR_OUT_OF_MEMORY ? free_bytes() : 0;
  if (event.op == Op::Launch && !event.label && data.symbolName) {
    event.label = Recorder::get().id_of(data.symbolName, Lock(Recorder::get().mutex()));
  }
  write_all(thread, call);
}

ALLOTRACE_COLD void collect_error(Thread& thread, Api& api, int error) {
  if (!error || !thread.has_uncollected_error) return;
  thread.has_uncollected_error = api.text == "cudaPeekAtLastError";  // which leaves it there
  Event event;
  init_event(event, thread, Op::LastError);
  event.name = Recorder::get().id_of(api.name);
  event.stack = capture_stack(thread, Native::Always);
  event.result = 0;
  event.value = error;
  Recorder::get().write(event, thread.epoch);
}

ALLOTRACE_COLD void decode_result(Thread& thread, OpenCall& call, const CUpti_CallbackData& data) {
  Call decoding(thread, call, call.api->per_thread, nullptr);
  call.api->decoder.after(decoding, data.functionParams);
  if (!decoding.changed) return;
  attribute(thread, call, false);
  write_all(thread, call);
}

void complete(Thread& thread, OpenCall& call, const CUpti_CallbackData& data, int result) {
  Api& api = *call.api;
  OpenCall* const around = runtime_call_around(thread, call);
  const bool failed = result && result != CUDA_ERROR_NOT_READY;
  // Inside a runtime call, only what the runtime passes on is the program's failure.
  if (failed && (call.count || (!around && !call.failure_recorded))) {
    fail(thread, call, data, result);
    if (around) around->failure_recorded = true;
  } else if (!result && api.decoder.after) {
    decode_result(thread, call, data);
  }
  if (call.count && !api.is_runtime && deep::is_enabled()) deep::after_call(thread, call, result);
  if (call.count && !api.is_runtime && kernels::is_enabled()) kernels::after_call(thread, call, result);
  if (call.count && !result) limits::after_call(thread, call.events[0]);
  if (failed && api.is_runtime) {
    thread.has_uncollected_error = true;
    watch_last_error();
  }
  const bool spinning = call.count && is_spinning(thread, call, result);
  for (size_t i = call.count; i-- > 0;) {
    spinning ? Recorder::get().erase(call.events[i], thread.epoch)
             : Recorder::get().finish(call.events[i], result, thread.epoch);
  }
}

OpenCall& push(Thread& thread, Api& api) {
  OpenCall& call = thread.calls[thread.depth++];
  call.api = &api;
  call.count = 0;
  call.has_stack = call.has_native_frames = call.failure_recorded = false;
  return call;
}

}  // namespace

void on_enter(Thread& thread, Api& api, const CUpti_CallbackData& data) {
  if (api.collects_error || thread.depth == thread.calls.size()) return;
  OpenCall& call = push(thread, api);
  if (deep::is_enabled()) deep::try_counters();
  if (!api.decoder.before) return;
  track_context(thread, data.context);
  Call decoding(thread, call, api.per_thread, data.symbolName);
  api.decoder.before(decoding, data.functionParams);
  if (!call.count) return;
  if (call.events[0].op == Op::Alloc) look_for_new_resources();
  begin(thread, call);
  if (!api.is_runtime && deep::is_enabled()) deep::before_call(thread, call);
  if (!api.is_runtime && kernels::is_enabled()) kernels::before_call(thread, call);
}

void on_exit(Thread& thread, Api& api, const CUpti_CallbackData& data) {
  const int result = data.functionReturnValue ? *static_cast<const int*>(data.functionReturnValue) : 0;
  if (api.collects_error) return collect_error(thread, api, result);
  // We may have subscribed in the middle of this call.
  if (!thread.depth || thread.calls[thread.depth - 1].api != &api) return;
  OpenCall& call = thread.calls[thread.depth - 1];
  // A runtime call that went well has usually left everything to its driver call.
  if (result || call.count || !api.is_runtime) complete(thread, call, data, result);
  --thread.depth;
}

}  // namespace allotrace
