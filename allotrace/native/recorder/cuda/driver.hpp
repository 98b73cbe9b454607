// Our own calls of the driver. None of them goes through the runtime, so none touches its last-error slot.
#pragma once

#include <cuda.h>

#include "recorder/thread.hpp"

namespace allotrace {

#define ALLOTRACE_DRIVER_FUNCTIONS(F) \
  F(cuCtxGetCurrent)                  \
  F(cuCtxGetDevice)                   \
  F(cuCtxGetDevice_v2)                \
  F(cuCtxGetId)                       \
  F(cuCtxRecordEvent)                 \
  F(cuCtxSetCurrent)                  \
  F(cuCtxSynchronize)                 \
  F(cuDeviceGetAttribute)             \
  F(cuDeviceGetName)                  \
  F(cuDeviceGetUuid_v2)               \
  F(cuDevicePrimaryCtxRetain)         \
  F(cuDeviceTotalMem_v2)              \
  F(cuDriverGetVersion)               \
  F(cuEventCreate)                    \
  F(cuEventDestroy_v2)                \
  F(cuEventQuery)                     \
  F(cuEventRecord)                    \
  F(cuEventSynchronize)               \
  F(cuFuncGetModule)                  \
  F(cuFuncGetName)                    \
  F(cuFuncGetParamInfo)               \
  F(cuGraphBatchMemOpNodeGetParams)   \
  F(cuGraphChildGraphNodeGetGraph)    \
  F(cuGraphEventRecordNodeGetEvent)   \
  F(cuGraphEventWaitNodeGetEvent)     \
  F(cuGraphGetNodes)                  \
  F(cuGraphKernelNodeGetParams_v2)    \
  F(cuGraphMemcpyNodeGetParams)       \
  F(cuGraphMemsetNodeGetParams)       \
  F(cuGraphNodeGetType)               \
  F(cuGraphUpload)                    \
  F(cuInit)                           \
  F(cuKernelGetFunction)              \
  F(cuKernelGetName)                  \
  F(cuKernelGetParamInfo)             \
  F(cuLaunchKernel)                   \
  F(cuMemAlloc_v2)                    \
  F(cuMemGetInfo_v2)                  \
  F(cuMemHostGetDevicePointer_v2)     \
  F(cuMemHostRegister_v2)             \
  F(cuMemsetD32Async)                 \
  F(cuModuleGetFunction)              \
  F(cuModuleLoadData)                 \
  F(cuPointerGetAttributes)           \
  F(cuStreamCreate)                   \
  F(cuStreamGetCaptureInfo_v3)        \
  F(cuStreamGetDevice)                \
  F(cuStreamGetFlags)                 \
  F(cuStreamIsCapturing)              \
  F(cuStreamQuery)                    \
  F(cuStreamSynchronize)              \
  F(cuStreamWaitEvent)                \
  F(cuStreamWaitValue32_v2)           \
  F(cuStreamWriteValue32_v2)          \
  F(cuThreadExchangeStreamCaptureMode)

// A function that the driver lacks fails as not supported.
template <class Function>
struct DriverFunction;

template <class... Arguments>
struct DriverFunction<CUresult(Arguments...)> {
  CUresult (*address)(Arguments...) = nullptr;
  CUresult operator()(Arguments... arguments) const {
    return address ? address(arguments...) : CUDA_ERROR_NOT_SUPPORTED;
  }
};

struct Driver {
#define F(name) DriverFunction<decltype(::name)> name;
  ALLOTRACE_DRIVER_FUNCTIONS(F)
#undef F
};

// Finds the driver if the program has loaded it. Until then every function fails.
ALLOTRACE_APART bool find_driver();
const Driver& driver();

// Sets `thread.device`, and describes a device in the trace when it is first met.
void track_context(Thread& thread, CUcontext context);
ALLOTRACE_COLD void track_current_context(Thread& thread);

// In the strict modes, a call that CUDA thinks unsafe would invalidate a capture that is under way, on any thread.
class RelaxedCapture {
 public:
  RelaxedCapture() : exchanged_(!driver().cuThreadExchangeStreamCaptureMode(&mode_)) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (exchanged_) driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  const bool exchanged_;
};

// False while the stream is being captured, or while using it would break another's capture.
bool is_outside_capture(CUstream stream);

// The current device's free bytes; 0 if they cannot be had.
ALLOTRACE_COLD int64_t free_bytes();

}  // namespace allotrace
