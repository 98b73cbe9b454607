// The driver's allocations, frees, prefetches and advice.
#include "call.hpp"
#include "memory_map.hpp"
#include "other_releases.hpp"

namespace allotrace {
namespace {

template <class Work>
void with_map(Work work) {
  const Lock lock(Recorder::get().mutex());
  work(state<MemoryMap>(lock));
}

// A block of another process, whose size only the driver knows.
void imported(Call& call, uint64_t address) {
  const Region region = ask_driver(address);
  call.first().size = region.end > address ? region.end - address : 0;
  call.allocated(address);
}

// A pool may serve managed or host memory, or another device's.
void allocated_from_pool(Call& call, uint64_t address) {
  if (const Memory memory = ask_driver(address).memory; memory != Memory::Unknown) call.first().memory = memory;
  call.allocated(address);
}

void add_allocations(Decoders& decoders) {
  const auto allocated = [](Call& c, auto& p) { c.allocated(*p.dptr); };
  ON(cuMemAlloc_v2, [](Call& c, auto& p) { c.alloc(p.bytesize, Memory::Device); }, allocated);
  ON(cuMemAllocManaged, [](Call& c, auto& p) { c.alloc(p.bytesize, Memory::Managed); }, allocated);
  ON(cuMemAllocAsync, [](Call& c, auto& p) { c.alloc_async(p.bytesize, p.hStream); }, allocated);
  ON(
      cuMemAllocFromPoolAsync, [](Call& c, auto& p) { c.alloc_async(p.bytesize, p.hStream); },
      [](Call& c, auto& p) { allocated_from_pool(c, *p.dptr); });
  ON(
      cuMemAllocPitch_v2, [](Call& c, auto& p) { c.alloc(p.WidthInBytes * p.Height, Memory::Device); },
      [](Call& c, auto& p) {
        c.first().size = *p.pPitch * p.Height;
        c.first().shape = Shape{int64_t(p.WidthInBytes), int64_t(p.Height), 1, int64_t(*p.pPitch)};
        c.allocated(*p.dptr);
      });
  const auto pinned = [](Call& c, auto& p) { c.alloc(p.bytesize, Memory::Pinned); };
  ON(cuMemAllocHost_v2, pinned, [](Call& c, auto& p) { c.allocated(word(*p.pp)); });
  ON(cuMemHostAlloc, pinned,
     [](Call& c, auto& p) { c.allocated(word(*p.pp), p.Flags & CU_MEMHOSTALLOC_WRITECOMBINED); });
  ON(
      cuMemHostRegister_v2, [](Call& c, auto& p) { c.alloc(p.bytesize, Memory::Registered).address = word(p.p); },
      [](Call& c, auto& p) { c.allocated(word(p.p), p.Flags & CU_MEMHOSTREGISTER_IOMEMORY); });

  const auto import = [](Call& c, auto&) { c.alloc(0, Memory::Device, flag::External); };
  decoders.on<cuIpcOpenMemHandle_v2_params>({"cuIpcOpenMemHandle", "cuIpcOpenMemHandle_v2"}, import,
                                            [](Call& c, auto& p) { imported(c, *p.pdptr); });
  ON(cuExternalMemoryGetMappedBuffer, import, [](Call& c, auto& p) { imported(c, *p.devPtr); });
  ON(cuMemPoolImportPointer, import, [](Call& c, auto& p) { imported(c, *p.ptr_out); });
  ON(cuIpcCloseMemHandle, [](Call& c, auto& p) { c.free(p.dptr).flags |= flag::External; });
  ON(cuIpcGetMemHandle, [](Call& c, auto& p) { c.add(Op::Share).address = p.dptr; });
  ON(cuMemPoolExportPointer, [](Call& c, auto& p) { c.add(Op::Share).address = p.ptr; });

  ON(cuMemFree_v2, [](Call& c, auto& p) {
    if (p.dptr) c.free(p.dptr);
  });
  ON(cuMemFreeAsync, [](Call& c, auto& p) {
    if (p.dptr) c.free_async(p.dptr, p.hStream);
  });
  const auto free_host = [](Call& c, auto& p) {
    if (p.p) c.free(word(p.p));
  };
  ON(cuMemFreeHost, free_host);
  ON(cuMemHostUnregister, free_host);
}

void add_virtual_memory(Decoders& decoders) {
  const auto virtual_call = [](Call& c, uint64_t address, uint64_t size, uint64_t handle) {
    Event& event = c.add(Op::Virtual);
    event.address = address, event.size = size, event.value = handle;
  };
  ON(
      cuMemAddressReserve, [=](Call& c, auto& p) { virtual_call(c, p.addr, p.size, 0); },
      [](Call& c, auto& p) { c.first().address = *p.ptr, c.changed = true; });
  ON(cuMemAddressFree, [=](Call& c, auto& p) { virtual_call(c, p.ptr, p.size, 0); });
  ON(cuMemRelease, [=](Call& c, auto& p) { virtual_call(c, 0, 0, p.handle); });
  // A failure here is a failed allocation. On success, the memory becomes a block only when it is mapped.
  ON(
      cuMemCreate, [](Call& c, auto& p) { c.alloc(p.size, Memory::Device, flag::Virtual); },
      [](Call& c, auto& p) { c.first().op = Op::Virtual, c.first().value = *p.handle, c.changed = true; });
  ON(
      cuMemMap, [](Call& c, auto& p) { c.alloc(p.size, Memory::Device, flag::Virtual).value = p.handle; },
      [](Call& c, auto& p) { allocated_from_pool(c, p.ptr); });
  // Other processes and devices can write such memory. A handle is known by the mappings that have it in `value`.
  const auto share_handle = [](Call& c, uint64_t handle) { c.add(Op::Share, flag::Virtual).value = handle; };
  const auto bind_handle = [=](Call& c, auto& p) { share_handle(c, p.memHandle); };
  const auto bind_address = [](Call& c, auto& p) { c.add(Op::Share).address = p.memptr; };
  ON(cuMemExportToShareableHandle, [=](Call& c, auto& p) { share_handle(c, p.handle); });
  ON(cuMulticastBindMem, bind_handle);
  ON(cuMulticastBindAddr, bind_address);
  decoders.on<BindHandle>({"cuMulticastBindMem_v2"}, bind_handle);
  decoders.on<BindAddress>({"cuMulticastBindAddr_v2"}, bind_address);
  ON(cuMemUnmap, [](Call& c, auto& p) {
    Event& event = c.free(p.ptr);
    event.size = p.size;
    event.flags |= flag::Virtual;
    with_map([&](MemoryMap& map) { map.remove(p.ptr, p.size); });
  });
}

void add_hints(Decoders& decoders) {
  const auto prefetch = [](Call& c, uint64_t address, uint64_t size, int64_t location, CUstream stream) {
    c.range(c.on_stream(Op::Prefetch, stream), address, size).value = location;
  };
  const auto prefetch_batch = [=](Call& c, auto& p) {
    if (!p.dptrs || !p.sizes || !p.prefetchLocs || !p.prefetchLocIdxs || !p.numPrefetchLocs) return;
    for (size_t i = 0, place = 0; i < p.count; ++i) {
      while (place + 1 < p.numPrefetchLocs && p.prefetchLocIdxs[place + 1] <= i) ++place;
      prefetch(c, p.dptrs[i], p.sizes[i], location_of(p.prefetchLocs[place]), p.hStream);
    }
  };
  const auto discard_batch = [](Call& c, auto& p) {
    for (size_t i = 0; p.dptrs && p.sizes && i < p.count; ++i) {
      c.memset(p.dptrs[i], p.sizes[i], p.hStream).flags |= flag::Discard;
    }
  };
  ON(cuMemPrefetchAsync, [=](Call& c, auto& p) { prefetch(c, p.devPtr, p.count, p.dstDevice, p.hStream); });
  ON(cuMemPrefetchAsync_v2,
     [=](Call& c, auto& p) { prefetch(c, p.devPtr, p.count, location_of(p.location), p.hStream); });
  ON(cuMemPrefetchBatchAsync, prefetch_batch);
  ON(cuMemDiscardBatchAsync, discard_batch);
  ON(cuMemDiscardAndPrefetchBatchAsync, [=](Call& c, auto& p) { discard_batch(c, p), prefetch_batch(c, p); });

  const auto advise = [](Call& c, auto& p) { c.range(c.add(Op::Advise), p.devPtr, p.count).value = p.advice; };
  ON(cuMemAdvise, advise);
  ON(cuMemAdvise_v2, advise);
  ON(
      cuPointerSetAttribute, [](Call&, auto&) {},
      [](Call&, auto& p) {
        with_map([&](MemoryMap& map) {
          Region* region = p.attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS ? map.find(p.ptr) : nullptr;
          if (region) region->sync_memops = *static_cast<const unsigned char*>(p.value);
        });
      });
}

}  // namespace

void add_memory_decoders(Decoders& decoders) {
  add_allocations(decoders);
  add_virtual_memory(decoders);
  add_hints(decoders);
}

}  // namespace allotrace
