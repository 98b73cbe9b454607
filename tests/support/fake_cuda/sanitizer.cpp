// Stands in for the Sanitizer API. The device's code of kernels mode runs here on the host, in one thread.
#include <sanitizer_callbacks.h>

#include <cstdlib>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "recorder/kernels/device/around_launch.hpp"
#include "recorder/kernels/device/on_access.hpp"

using namespace allotrace::kernels;

namespace {

constexpr uint64_t kFunctionPc = 0x7000'0000'1000;

Sanitizer_CallbackFunc subscriber;
std::set<std::pair<int, uint32_t>> enabled;
std::set<CUmodule> patched;
const void* launch_data;
CUgraphNode last_node;
std::vector<std::pair<CUfunction, CUgraphNode>> to_upload;
uint32_t cta, thread;
uint64_t grid, clock_time;
bool has_faulted;
int patch_changes;
char before_launch, after_launch;

void call(Sanitizer_CallbackDomain domain, uint32_t id, const void* data) {
  if (enabled.count({domain, id})) subscriber(nullptr, domain, id, data);
}

}  // namespace

uint64_t allotrace::kernels::grid_id() { return grid; }
uint32_t allotrace::kernels::cta_index() { return cta; }
uint32_t allotrace::kernels::thread_index() { return thread; }
uint64_t allotrace::kernels::nanoseconds() { return clock_time; }

extern "C" {

void fake_sanitizer_call(int domain, uint32_t id, int is_exit, const void* parameters, int* result, CUcontext context) {
  const Sanitizer_CallbackData data{Sanitizer_ApiCallbackSite(is_exit), "", parameters, result, nullptr, context};
  call(Sanitizer_CallbackDomain(domain), id, &data);
}

// Each kernel is a module of its own.
void fake_load(CUmodule kernel, const char* cubin, size_t size) {
  Sanitizer_ResourceModuleData data{};
  cuCtxGetCurrent(&data.context);
  data.module = kernel, data.pCubin = cubin, data.cubinSize = size;
  call(SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_MODULE_LOADED, &data);
}

// Thread i makes the access at `address + i * step`.
struct Accesses {
  uint64_t kind, address, size, threads, step, pc, unused;
};

void fake_begin(CUfunction kernel, CUgraphNode node) {
  Sanitizer_GraphNodeLaunchData data{};
  data.node = node, data.nodeType = CU_GRAPH_NODE_TYPE_KERNEL;
  Sanitizer_LaunchData& launch = data.launchData;
  launch.function = kernel, launch.module = CUmodule(kernel), launch.gridId = uint64_t(node) & 0xffff;
  launch.gridDim_x = 1 << 30, launch.gridDim_y = launch.blockDim_y = 1, launch.blockDim_x = 64;
  node ? call(SANITIZER_CB_DOMAIN_GRAPHS, SANITIZER_CBID_GRAPHS_NODE_LAUNCH_BEGIN, &data)
       : call(SANITIZER_CB_DOMAIN_LAUNCH, SANITIZER_CBID_LAUNCH_BEGIN, &launch);
}

// As on a device, a kernel gets the data that was set last.
void fake_run(CUmodule kernel, CUgraphNode node, const Accesses* accesses, size_t count, uint64_t nanoseconds) {
  grid = uint64_t(node) & 0xffff, clock_time += nanoseconds;
  for (const Accesses* each = accesses; patched.count(kernel) && each < accesses + count; ++each) {
    for (uint64_t i = 0; i < each->threads; ++i) {
      cta = i / 64, thread = i % 64;
      const uint64_t data = uint64_t(launch_data), address = each->address + i * each->step;
      const uint32_t pc = uint32_t(kFunctionPc + each->pc);
      if (each->size <= 32) on_access(data, address, each->size, pc, Kind(each->kind), each->unused);
      if (each->size > 32 && data) on_any_access(data, address, each->size, pc, Kind(each->kind), kAllBytes);
    }
  }
}

void fake_fault() { has_faulted = true; }
void fake_captured(CUfunction kernel, CUgraphNode node) { to_upload.emplace_back(kernel, last_node = node); }
int fake_is_patched(CUmodule kernel) { return patched.count(kernel); }
int fake_patch_changes() { return patch_changes; }

SanitizerResult sanitizerSubscribe(Sanitizer_SubscriberHandle* handle, Sanitizer_CallbackFunc function, void*) {
  if (std::getenv("FAKE_SANITIZER_REFUSES")) return SANITIZER_ERROR_NOT_SUPPORTED;
  return subscriber = function, *handle = Sanitizer_SubscriberHandle(1), SANITIZER_SUCCESS;
}

SanitizerResult sanitizerEnableCallback(uint32_t, Sanitizer_SubscriberHandle, Sanitizer_CallbackDomain domain,
                                        Sanitizer_CallbackId id) {
  return enabled.emplace(domain, id), SANITIZER_SUCCESS;
}

SanitizerResult sanitizerAddPatches(const void*, CUcontext) { return SANITIZER_SUCCESS; }
SanitizerResult sanitizerPatchInstructions(Sanitizer_InstructionId, CUmodule, const char*) { return SANITIZER_SUCCESS; }
SanitizerResult sanitizerPatchModule(CUmodule module) {
  return ++patch_changes, patched.insert(module), SANITIZER_SUCCESS;
}
SanitizerResult sanitizerUnpatchModule(CUmodule module) {
  return ++patch_changes, patched.erase(module), SANITIZER_SUCCESS;
}

SanitizerResult sanitizerSetLaunchCallbackData(Sanitizer_LaunchHandle, CUfunction, Sanitizer_StreamHandle,
                                               const void* data) {
  return launch_data = data, SANITIZER_SUCCESS;
}

SanitizerResult sanitizerGetFunctionPcAndSize(CUmodule, const char*, uint64_t* pc, uint64_t* size) {
  return *pc = kFunctionPc, *size = 4096, SANITIZER_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const std::string wanted = name;
  *function = CUfunction(wanted == "before_launch"  ? &before_launch
                         : wanted == "after_launch" ? &after_launch
                                                    : nullptr);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void** arguments, void**) {
  if (!function) return CUDA_ERROR_NOT_SUPPORTED;
  if (has_faulted) return CUDA_SUCCESS;
  const Run& run = *static_cast<Run*>(arguments[0]);
  if (function == CUfunction(&before_launch)) return prepare(run, 0, 1), CUDA_SUCCESS;
  for (uint32_t index : {2, 0, 1}) find_edges(run, index, 3);
  return publish(run, 0, 1), sign(run), CUDA_SUCCESS;
}

CUresult cuFuncGetModule(CUmodule* module, CUfunction function) { return *module = CUmodule(function), CUDA_SUCCESS; }
CUresult cuGraphUpload(CUgraphExec, CUstream) {
  for (const auto& [kernel, node] : std::exchange(to_upload, {})) fake_begin(kernel, node);
  return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext, CUevent) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }

CUresult cuStreamGetCaptureInfo(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph* graph,
                                const CUgraphNode** nodes, const CUgraphEdgeData**, size_t* count) {
  return *graph = CUgraph(uintptr_t(last_node) & ~0xffff), *nodes = &last_node, *count = 1, CUDA_SUCCESS;
}

}  // extern "C"
