// The driver's launches, streams, events and syncs.
#include "arguments.hpp"
#include "call.hpp"
#include "memory_map.hpp"
#include "recorder/kernels/kernels.hpp"
#include "recorder/os/sigsegv.hpp"

namespace allotrace {
namespace {

template <class Geometry>
void launch(Call& call, CUfunction function, const Geometry& g, void** parameters, void** extra) {
  Event& event = call.on_stream(Op::Launch, g.hStream);
  event.size = uint64_t{g.gridDimX} * g.gridDimY * g.gridDimZ * g.blockDimX * g.blockDimY * g.blockDimZ;
  scan_launch(call.thread, event, function, call.symbol, {g.gridDimX, g.gridDimY}, parameters, extra);
  kernels::note_kernel(call.count() - 1, function);
}

void record_attribute(Call& call, const CUlaunchConfig& config, CUlaunchAttributeID id) {
  for (unsigned i = 0; config.attrs && i < config.numAttrs; ++i) {
    const CUevent event = config.attrs[i].value.programmaticEvent.event;  // both kinds begin with their event
    if (config.attrs[i].id != id || !event) continue;
    call.on_stream(Op::EventRecord, config.hStream).cuda_event = event_id(call.thread, event);
  }
}

// The copy engine's work, of which the call gives the addresses and not the extent of the result.
void decompress(Call& call, const cuMemBatchDecompressAsync_params& p) {
  for (size_t i = 0; p.paramsArray && i < p.count; ++i) {
    const CUmemDecompressParams& part = p.paramsArray[i];
    Event& event = call.on_stream(Op::Launch, p.stream);
    event.label = Recorder::get().id_of("decompress(void const*, void*, unsigned int*)", Lock(Recorder::get().mutex()));
    for (uint64_t address : {word(part.src), word(part.dst), word(part.dstActBytes)}) {
      event.pointers.push_back({address, 0, uint16_t(event.pointers.size()), 8, region_at(address).memory, 0});
    }
  }
}

// Drivers before CUDA 13 tell only the current context's device.
Event& in_context(Event& event, CUcontext context) {
  if (CUdevice device; context && !driver().cuCtxGetDevice_v2(&device, context)) event.device = device;
  return event;
}

void add_launches(Decoders& decoders) {
  ON(cuLaunchKernel, [](Call& c, auto& p) { launch(c, p.f, p, p.kernelParams, p.extra); });
  ON(cuLaunchCooperativeKernel, [](Call& c, auto& p) { launch(c, p.f, p, p.kernelParams, nullptr); });
  ON(cuLaunchKernelEx, [](Call& c, auto& p) {
    if (!p.config) return;
    // A launch is complete once its blocks have begun. Whoever waits for a programmatic event also waits, inside its
    // kernel, for the results that it needs.
    record_attribute(c, *p.config, CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT);
    launch(c, p.f, *p.config, p.kernelParams, p.extra);
    record_attribute(c, *p.config, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT);
  });
  const auto host_function = [](Call& c, auto& p) { c.on_stream(Op::HostFunction, p.hStream); };
  decoders.on<cuLaunchHostFunc_params>({"cuLaunchHostFunc", "cuLaunchHostFunc_v2"}, host_function);
  ON(cuMemBatchDecompressAsync, decompress);
  const auto encode = [](Call& c, auto& p) { carry_to_next_launch(c.thread, word(p.globalAddress)); };
  ON(cuTensorMapEncodeTiled, encode);
  ON(cuTensorMapEncodeIm2col, encode);
  ON(cuTensorMapEncodeIm2colWide, encode);
  ON(cuTensorMapReplaceAddress, encode);
  ON(cuStreamAddCallback, host_function);
  decoders.on<char>({"cuModuleUnload", "cuLibraryUnload"}, [](Call&, auto&) { forget_kernels(); });
}

void add_streams(Decoders& decoders) {
  const auto create = [](Call& c, unsigned flags) {
    c.add(Op::StreamCreate, flags & CU_STREAM_NON_BLOCKING ? flag::NonBlocking : 0);
  };
  const auto created = [](Call& c, auto& p) {
    c.first().stream = new_stream_id(*p.phStream);
    c.first().address = word(*p.phStream);
    c.changed = true;
  };
  ON(cuStreamCreate, [=](Call& c, auto& p) { create(c, p.Flags); }, created);
  ON(cuStreamCreateWithPriority, [=](Call& c, auto& p) { create(c, p.flags); }, created);
  ON(cuGreenCtxStreamCreate, [=](Call& c, auto& p) { create(c, p.flags); }, created);
  ON(cuStreamDestroy_v2, [](Call& c, auto& p) {
    c.on_stream(Op::StreamDestroy, p.hStream);
    watch_destroyed_stream(p.hStream);
  });
  ON(cuStreamSynchronize, [](Call& c, auto& p) { c.on_stream(Op::StreamSync, p.hStream); });
  ON(cuStreamQuery, [](Call& c, auto& p) { c.on_stream(Op::StreamQuery, p.hStream); });
  ON(cuStreamWaitEvent, [](Call& c, auto& p) {
    const uint32_t flags = p.Flags & CU_EVENT_WAIT_EXTERNAL ? flag::External : 0;
    c.add(Op::StreamWait, p.hStream, flags).cuda_event = event_id(c.thread, p.hEvent);
  });
  decoders.on<char>({"cuCtxSynchronize"}, [](Call& c, auto&) { c.add(Op::DeviceSync); });
  const auto sync_context = [](Call& c, auto& p) { in_context(c.add(Op::DeviceSync), p.ctx); };
  ON(cuCtxSynchronize_v2, sync_context);

  const auto reset = [](Call&, auto&) {
    forget_kernels();
    const Lock lock(Recorder::get().mutex());
    state<MemoryMap>(lock).remove(0, UINT64_MAX);  // whatever survives is looked up in the driver again
  };
  ON(cuDevicePrimaryCtxReset_v2, [](Call& c, auto& p) { c.add(Op::DeviceReset).device = p.dev; }, reset);
  ON(cuDevicePrimaryCtxReset, [](Call& c, auto& p) { c.add(Op::DeviceReset).device = p.dev; }, reset);
  ON(cuCtxDestroy_v2, sync_context, reset);
  decoders.on<char>({"cuDevicePrimaryCtxRelease_v2"}, [](Call&, auto&) { forget_kernels(); });
}

void add_events(Decoders& decoders) {
  const auto created = [](Call& c, auto& p) {
    c.first().cuda_event = new_event_id(*p.phEvent);
    c.first().address = word(*p.phEvent);
    c.changed = true;
  };
  ON(cuEventCreate, [](Call& c, auto&) { c.add(Op::EventCreate); }, created);
  ON(cuIpcOpenEventHandle, [](Call& c, auto&) { c.add(Op::EventCreate, flag::External); }, created);
  ON(cuIpcGetEventHandle, [](Call& c, auto& p) { c.on_event(Op::Share, p.event); });
  ON(cuEventDestroy_v2, [](Call& c, auto& p) { c.on_event(Op::EventDestroy, p.hEvent); });
  ON(cuEventSynchronize, [](Call& c, auto& p) { c.on_event(Op::EventSync, p.hEvent); });
  ON(cuEventQuery, [](Call& c, auto& p) { c.on_event(Op::EventQuery, p.hEvent); });
  // It succeeds only if both events are done, so it counts as a query of each.
  const auto elapsed = [](Call& c, auto& p) {
    c.on_event(Op::EventQuery, p.hStart), c.on_event(Op::EventQuery, p.hEnd);
  };
  ON(cuEventElapsedTime, elapsed);
  ON(cuEventElapsedTime_v2, elapsed);
  const auto record = [](Call& c, auto& p, uint32_t flags) {
    c.add(Op::EventRecord, p.hStream, flags).cuda_event = event_id(c.thread, p.hEvent);
  };
  ON(cuEventRecord, [=](Call& c, auto& p) { record(c, p, 0); });
  ON(cuEventRecordWithFlags,
     [=](Call& c, auto& p) { record(c, p, p.flags & CU_EVENT_RECORD_EXTERNAL ? flag::External : 0); });
  ON(cuCtxRecordEvent, [](Call& c, auto& p) { in_context(c.on_event(Op::EventRecord, p.hEvent), p.hCtx); });
  ON(cuGreenCtxRecordEvent, [](Call& c, auto& p) { c.on_event(Op::EventRecord, p.hEvent); });
  ON(cuCtxWaitEvent, [](Call& c, auto& p) { in_context(c.on_event(Op::StreamWait, p.hEvent), p.hCtx); });
  ON(cuGreenCtxWaitEvent, [](Call& c, auto& p) { c.on_event(Op::StreamWait, p.hEvent); });
}

void value_call(Call& call, Op op, CUstream stream, uint64_t address, uint64_t size, uint64_t value, unsigned flags) {
  Event& event = call.range(call.on_stream(op, stream), address, size);
  event.value = value;
  if (op == Op::WaitValue) event.source = flags & 3;  // the comparison
}

void add_values(Decoders& decoders) {
  const auto value = [](Op op) {
    return [=](Call& c, auto& p) { value_call(c, op, p.stream, p.addr, sizeof p.value, p.value, p.flags); };
  };
  decoders.on<cuStreamWriteValue32_v2_params>({"cuStreamWriteValue32", "cuStreamWriteValue32_v2"},
                                              value(Op::WriteValue));
  decoders.on<cuStreamWriteValue64_v2_params>({"cuStreamWriteValue64", "cuStreamWriteValue64_v2"},
                                              value(Op::WriteValue));
  decoders.on<cuStreamWaitValue32_v2_params>({"cuStreamWaitValue32", "cuStreamWaitValue32_v2"}, value(Op::WaitValue));
  decoders.on<cuStreamWaitValue64_v2_params>({"cuStreamWaitValue64", "cuStreamWaitValue64_v2"}, value(Op::WaitValue));
  decoders.on<cuStreamBatchMemOp_v2_params>({"cuStreamBatchMemOp", "cuStreamBatchMemOp_v2"}, [](Call& c, auto& p) {
    decode_values(c, p.stream, p.paramArray, p.count);
  });
  ON(cuWaitExternalSemaphoresAsync, [](Call& c, auto& p) { c.on_stream(Op::WaitValue, p.stream); });
}

}  // namespace

void decode_values(Call& call, CUstream stream, const CUstreamBatchMemOpParams* operations, unsigned count) {
  for (unsigned i = 0; operations && i < count; ++i) {
    const CUstreamBatchMemOpParams& op = operations[i];
    const bool wide = op.operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 || op.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64;
    const auto add = [&](Op kind, const auto& o) {
      value_call(call, kind, stream, o.address, wide ? 8 : 4, wide ? o.value64 : o.value, o.flags);
    };
    if (op.operation == (wide ? CU_STREAM_MEM_OP_WAIT_VALUE_64 : CU_STREAM_MEM_OP_WAIT_VALUE_32)) {
      add(Op::WaitValue, op.waitValue);
    } else if (op.operation == (wide ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32)) {
      add(Op::WriteValue, op.writeValue);
    } else if (op.operation > CU_STREAM_MEM_OP_BARRIER) {
      call.add(Op::Call, stream, flag::Truncated);  // newer than this build
    }
  }
}

void add_stream_decoders(Decoders& decoders) {
  add_launches(decoders);
  add_streams(decoders);
  add_events(decoders);
  add_values(decoders);
}

}  // namespace allotrace
