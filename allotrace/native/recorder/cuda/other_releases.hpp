// The parameters of calls that are older or newer than the headers that we build with. tools/check_wheels.py compares
// each struct with the one that its comment names, in the releases that have it.
#pragma once

#include <cuda.h>
#include <driver_types.h>

namespace allotrace {

// cuMemcpyWithAttributesAsync
struct CopyWithAttributes {
  CUdeviceptr dst;
  CUdeviceptr src;
  size_t size;
  CUmemcpyAttributes* attr;
  CUstream hStream;
};

// cuMemcpy3DWithAttributesAsync
struct Copy3DWithAttributes {
  CUDA_MEMCPY3D_BATCH_OP* op;
  unsigned long long flags;
  CUstream hStream;
};

// cuStreamBeginRecaptureToGraph
struct BeginRecapture {
  CUstream hStream;
  CUstreamCaptureMode mode;
  CUgraph hGraph;
};

// cuMulticastBindMem_v2
struct BindHandle {
  CUmemGenericAllocationHandle mcHandle;
  CUdevice dev;
  size_t mcOffset;
  CUmemGenericAllocationHandle memHandle;
};

// cuMulticastBindAddr_v2
struct BindAddress {
  CUmemGenericAllocationHandle mcHandle;
  CUdevice dev;
  size_t mcOffset;
  CUdeviceptr memptr;
};

// cudaMemPrefetchAsync_v8000
struct PrefetchToDevice {
  const void* devPtr;
  size_t count;
  int dstDevice;
  cudaStream_t stream;
};

}  // namespace allotrace
