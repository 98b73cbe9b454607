// The runtime's calls. The driver's events replace these as soon as a call gets that far, so they stand only for calls
// that the runtime itself refused, that needed no driver, or that died on the way.
#include "call.hpp"
#include "other_releases.hpp"

namespace allotrace {
namespace {

// An empty request succeeds without the driver, and gives a null pointer.
void add_memory(Decoders& decoders) {
  const auto alloc = [](Memory memory) { return [=](Call& c, auto& p) { c.alloc(p.size, memory); }; };
  ON(cudaMalloc_v3020, alloc(Memory::Device));
  ON(cudaMallocManaged_v6000, alloc(Memory::Managed));
  ON(cudaMallocHost_v3020, alloc(Memory::Pinned));
  ON(cudaHostAlloc_v3020, alloc(Memory::Pinned));
  ON(cudaHostRegister_v4000, alloc(Memory::Registered));
  ON(cudaMallocAsync_v11020, [](Call& c, auto& p) { c.alloc_async(p.size, p.hStream); });
  ON(cudaFree_v3020, [](Call& c, auto& p) {
    if (p.devPtr) c.free(word(p.devPtr));
  });
  ON(cudaFreeAsync_v11020, [](Call& c, auto& p) {
    if (p.devPtr) c.free_async(word(p.devPtr), p.hStream);
  });
  decoders.on<cudaFreeHost_v3020_params>({"cudaFreeHost_v3020", "cudaHostUnregister_v4000"}, [](Call& c, auto& p) {
    if (p.ptr) c.free(word(p.ptr));
  });
  ON(cudaMemPrefetchAsync_v12020, [](Call& c, auto& p) {
    const int64_t location = p.location.type == cudaMemLocationTypeDevice ? p.location.id : -1;
    c.range(c.on_stream(Op::Prefetch, p.stream), word(p.devPtr), p.count).value = location;
  });
  decoders.on<PrefetchToDevice>({"cudaMemPrefetchAsync_v8000"}, [](Call& c, auto& p) {
    c.range(c.on_stream(Op::Prefetch, p.stream), word(p.devPtr), p.count).value = p.dstDevice;
  });
  decoders.on<cudaMemAdvise_v12020_params>({"cudaMemAdvise_v8000", "cudaMemAdvise_v12020"}, [](Call& c, auto& p) {
    c.range(c.add(Op::Advise), word(p.devPtr), p.count).value = p.advice;
  });
}

void add_copies(Decoders& decoders) {
  const auto shape = [](auto& p) {
    return Shape{int64_t(p.width), int64_t(p.height), 1, int64_t(p.dpitch), 0, int64_t(p.spitch)};
  };
  ON(cudaMemcpy_v3020, [](Call& c, auto& p) { c.copy(word(p.dst), word(p.src), p.count); });
  ON(cudaMemcpyAsync_v3020, [](Call& c, auto& p) { c.copy(word(p.dst), word(p.src), p.count, p.stream); });
  ON(cudaMemcpy2D_v3020, [=](Call& c, auto& p) { c.copy(word(p.dst), word(p.src), shape(p)); });
  ON(cudaMemcpy2DAsync_v3020, [=](Call& c, auto& p) { c.copy(word(p.dst), word(p.src), shape(p), p.stream); });
  ON(cudaMemset_v3020, [](Call& c, auto& p) { c.memset(word(p.devPtr), p.count); });
  ON(cudaMemsetAsync_v3020, [](Call& c, auto& p) { c.memset(word(p.devPtr), p.count, p.stream); });
}

void add_streams(Decoders& decoders) {
  const auto on_stream = [](Op op) { return [=](Call& c, auto& p) { c.on_stream(op, p.stream); }; };
  const auto on_event = [](Op op) { return [=](Call& c, auto& p) { c.on_event(op, p.event); }; };
  const auto on_both = [](Op op) {
    return [=](Call& c, auto& p) { c.on_stream(op, p.stream).cuda_event = event_id(c.thread, p.event); };
  };
  ON(cudaStreamDestroy_v5050, on_stream(Op::StreamDestroy));
  ON(cudaStreamSynchronize_v3020, on_stream(Op::StreamSync));
  ON(cudaStreamQuery_v3020, on_stream(Op::StreamQuery));
  ON(cudaStreamWaitEvent_v3020, on_both(Op::StreamWait));
  ON(cudaEventDestroy_v3020, on_event(Op::EventDestroy));
  ON(cudaEventSynchronize_v3020, on_event(Op::EventSync));
  ON(cudaEventQuery_v3020, on_event(Op::EventQuery));
  ON(cudaEventRecord_v3020, on_both(Op::EventRecord));
  ON(cudaEventRecordWithFlags_v11010, on_both(Op::EventRecord));
  decoders.on<char>({"cudaDeviceSynchronize_v3020"}, [](Call& c, auto&) { c.add(Op::DeviceSync); });
  decoders.on<char>({"cudaDeviceReset_v3020"}, [](Call& c, auto&) { c.add(Op::DeviceReset); });

  // Only the driver knows the arguments' layout, so they are not scanned here.
  const auto launch = [](Call& c, auto& p) { c.add(Op::Launch, p.stream, flag::Truncated); };
  ON(cudaLaunchKernel_v7000, launch);
  ON(cudaLaunchCooperativeKernel_v9000, launch);
  decoders.on<cudaLaunchKernel_v7000_params>({"__cudaLaunchKernel_v13000"}, launch);
  ON(cudaLaunchKernelExC_v11060, [=](Call& c, auto& p) {
    if (p.config) launch(c, *p.config);
  });
}

}  // namespace

void add_runtime_decoders(Decoders& decoders) {
  add_memory(decoders);
  add_copies(decoders);
  add_streams(decoders);
}

}  // namespace allotrace
