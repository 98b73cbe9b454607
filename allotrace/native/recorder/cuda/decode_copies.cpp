// The driver's copies and memsets.
#include "arguments.hpp"
#include "call.hpp"
#include "other_releases.hpp"

namespace allotrace {
namespace {

using Stream = Call::Stream;

// The stream of an asynchronous form, and none for a synchronous one.
template <class Parameters>
auto stream_of(const Parameters& p, int) -> decltype(Stream(p.hStream)) {
  return p.hStream;
}

template <class Parameters>
Stream stream_of(const Parameters&, long) {
  return {};
}

struct Side {
  uint64_t address;
  int64_t pitch, slice;
  bool is_array;
};

Side side(CUmemorytype type, const void* host, CUdeviceptr device, size_t x, size_t y, size_t z, size_t pitch,
          size_t height) {
  if (type == CU_MEMORYTYPE_ARRAY) return {0, 0, 0, true};
  const uint64_t base = type == CU_MEMORYTYPE_HOST ? word(host) : device;
  return {base + (z * height + y) * pitch + x, int64_t(pitch), int64_t(pitch * height), false};
}

Event& strided(Call& call, const Side& to, const Side& from, size_t width, size_t height, size_t depth, Stream stream) {
  const Shape shape{int64_t(width), int64_t(height), int64_t(depth), to.pitch, to.slice, from.pitch, from.slice};
  Event& event = call.copy(to.address, from.address, shape, stream);
  if (to.is_array) event.memory = Memory::Array;
  if (from.is_array) event.source_memory = Memory::Array;
  return event;
}

void copy_2d(Call& call, const CUDA_MEMCPY2D& c, Stream stream) {
  strided(call, side(c.dstMemoryType, c.dstHost, c.dstDevice, c.dstXInBytes, c.dstY, 0, c.dstPitch, 0),
          side(c.srcMemoryType, c.srcHost, c.srcDevice, c.srcXInBytes, c.srcY, 0, c.srcPitch, 0), c.WidthInBytes,
          c.Height, 1, stream);
}

template <class Copy>
Event& copy_3d(Call& call, const Copy& c, Stream stream) {
  return strided(call,
                 side(c.dstMemoryType, c.dstHost, c.dstDevice, c.dstXInBytes, c.dstY, c.dstZ, c.dstPitch, c.dstHeight),
                 side(c.srcMemoryType, c.srcHost, c.srcDevice, c.srcXInBytes, c.srcY, c.srcZ, c.srcPitch, c.srcHeight),
                 c.WidthInBytes, c.Height, c.Depth, stream);
}

uint32_t source_order(CUmemcpySrcAccessOrder order) {
  return order == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM ? 0 : flag::EagerSource;
}

const auto batch = [](Call& c, auto& p) {
  for (size_t i = 0, attribute = 0; p.dsts && p.srcs && p.sizes && i < p.count; ++i) {
    while (p.attrsIdxs && attribute + 1 < p.numAttrs && p.attrsIdxs[attribute + 1] <= i) ++attribute;
    Event& event = c.copy(p.dsts[i], p.srcs[i], p.sizes[i], p.hStream);
    if (p.attrs && p.numAttrs) event.flags |= source_order(p.attrs[attribute].srcAccessOrder);
  }
};

// Between two pointers an element is a byte. With an array, its size is not in the call, and the range is left short.
const auto batch_3d = [](Call& c, auto& p) {
  for (size_t i = 0; p.opList && i < p.numOps; ++i) {
    const CUDA_MEMCPY3D_BATCH_OP& op = p.opList[i];
    const auto operand = [&](const CUmemcpy3DOperand& o) {
      if (o.type != CU_MEMCPY_OPERAND_TYPE_POINTER) return Side{0, 0, 0, true};
      const size_t pitch = o.op.ptr.rowLength ? o.op.ptr.rowLength : op.extent.width;
      const size_t height = o.op.ptr.layerHeight ? o.op.ptr.layerHeight : op.extent.height;
      return Side{o.op.ptr.ptr, int64_t(pitch), int64_t(pitch * height), false};
    };
    strided(c, operand(op.dst), operand(op.src), op.extent.width, op.extent.height, op.extent.depth, p.hStream).flags |=
        source_order(op.srcAccessOrder);
  }
};

const auto uploaded = [](Call& c, auto&) {
  for (size_t i = 0; i < c.count(); ++i) c.changed |= scan_upload(c.event(i));
};

// ON_BOTH(cuMemcpy, cuMemcpyAsync, ...) decodes a synchronous form and its asynchronous twin alike.
#define ON_BOTH(sync, async, ...) ON(sync, __VA_ARGS__), ON(async, __VA_ARGS__)

void add_flat_copies(Decoders& decoders) {
  ON_BOTH(
      cuMemcpy, cuMemcpyAsync, [](Call& c, auto& p) { c.copy(p.dst, p.src, p.ByteCount, stream_of(p, 0)); }, uploaded);
  ON_BOTH(
      cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2,
      [](Call& c, auto& p) { c.copy(p.dstDevice, word(p.srcHost), p.ByteCount, stream_of(p, 0)); }, uploaded);
  ON_BOTH(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2,
          [](Call& c, auto& p) { c.copy(word(p.dstHost), p.srcDevice, p.ByteCount, stream_of(p, 0)); });
  ON_BOTH(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2,
          [](Call& c, auto& p) { c.copy(p.dstDevice, p.srcDevice, p.ByteCount, stream_of(p, 0)); });
  ON_BOTH(cuMemcpyPeer, cuMemcpyPeerAsync,
          [](Call& c, auto& p) { c.copy(p.dstDevice, p.srcDevice, p.ByteCount, stream_of(p, 0)).flags |= flag::Peer; });
  ON(cuMemcpyBatchAsync, batch, uploaded);
  ON(cuMemcpyBatchAsync_v2, batch, uploaded);
  decoders.on<CopyWithAttributes>(
      {"cuMemcpyWithAttributesAsync"},
      [](Call& c, auto& p) {
        c.copy(p.dst, p.src, p.size, p.hStream).flags |= p.attr ? source_order(p.attr->srcAccessOrder) : 0;
      },
      uploaded);

  ON_BOTH(cuMemcpyHtoA_v2, cuMemcpyHtoAAsync_v2,
          [](Call& c, auto& p) { c.copy(0, word(p.srcHost), p.ByteCount, stream_of(p, 0)).memory = Memory::Array; });
  ON_BOTH(cuMemcpyAtoH_v2, cuMemcpyAtoHAsync_v2, [](Call& c, auto& p) {
    c.copy(word(p.dstHost), 0, p.ByteCount, stream_of(p, 0)).source_memory = Memory::Array;
  });
  ON(cuMemcpyDtoA_v2, [](Call& c, auto& p) { c.copy(0, p.srcDevice, p.ByteCount).memory = Memory::Array; });
  ON(cuMemcpyAtoD_v2, [](Call& c, auto& p) { c.copy(p.dstDevice, 0, p.ByteCount).source_memory = Memory::Array; });
  ON(cuMemcpyAtoA_v2, [](Call& c, auto& p) {
    Event& event = c.copy(0, 0, p.ByteCount);
    event.memory = event.source_memory = Memory::Array;
  });
}

void add_strided_copies(Decoders& decoders) {
  const auto flat_2d = [](Call& c, auto& p) {
    if (p.pCopy) copy_2d(c, *p.pCopy, stream_of(p, 0));
  };
  ON_BOTH(cuMemcpy2D_v2, cuMemcpy2DAsync_v2, flat_2d);
  ON(cuMemcpy2DUnaligned_v2, flat_2d);
  ON_BOTH(cuMemcpy3D_v2, cuMemcpy3DAsync_v2, [](Call& c, auto& p) {
    if (p.pCopy) copy_3d(c, *p.pCopy, stream_of(p, 0));
  });
  ON_BOTH(cuMemcpy3DPeer, cuMemcpy3DPeerAsync, [](Call& c, auto& p) {
    if (p.pCopy) copy_3d(c, *p.pCopy, stream_of(p, 0)).flags |= flag::Peer;
  });
  ON(cuMemcpy3DBatchAsync, batch_3d);
  ON(cuMemcpy3DBatchAsync_v2, batch_3d);
  decoders.on<Copy3DWithAttributes>({"cuMemcpy3DWithAttributesAsync"}, [](Call& c, auto& p) {
    const cuMemcpy3DBatchAsync_v2_params one{1, p.op, p.flags, p.hStream};
    batch_3d(c, one);
  });
}

void add_memsets(Decoders& decoders) {
  const auto flat = [](uint64_t element) {
    return [=](Call& c, auto& p) { c.memset(p.dstDevice, p.N * element, stream_of(p, 0)); };
  };
  const auto pitched = [](uint64_t element) {
    return [=](Call& c, auto& p) {
      const Shape shape{int64_t(p.Width * element), int64_t(p.Height), 1, int64_t(p.dstPitch)};
      c.memset(p.dstDevice, shape, stream_of(p, 0));
    };
  };
  ON_BOTH(cuMemsetD8_v2, cuMemsetD8Async, flat(1));
  ON_BOTH(cuMemsetD16_v2, cuMemsetD16Async, flat(2));
  ON_BOTH(cuMemsetD32_v2, cuMemsetD32Async, flat(4));
  ON_BOTH(cuMemsetD2D8_v2, cuMemsetD2D8Async, pitched(1));
  ON_BOTH(cuMemsetD2D16_v2, cuMemsetD2D16Async, pitched(2));
  ON_BOTH(cuMemsetD2D32_v2, cuMemsetD2D32Async, pitched(4));
}

}  // namespace

void decode_copy_3d(Call& call, const CUDA_MEMCPY3D& copy, Stream stream) { copy_3d(call, copy, stream); }

void add_copy_decoders(Decoders& decoders) {
  add_flat_copies(decoders);
  add_strided_copies(decoders);
  add_memsets(decoders);
}

}  // namespace allotrace
