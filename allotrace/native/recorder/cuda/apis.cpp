#include "apis.hpp"

#include "callbacks.hpp"
#include "subscription.hpp"
#include "unknown_calls.hpp"

namespace allotrace {
namespace {

using subscription::kMaxCallbacks;

// Getters that frameworks call many times a launch, and functions that return no error code.
constexpr std::string_view kIgnored[] = {"__cudaRegister",
                                         "__cudaUnregister",
                                         "__cudaPush",
                                         "__cudaPop",
                                         "__cudaGet",
                                         "__cudaInit",
                                         "cudaCreateChannelDesc",
                                         "cudaGetErrorName",
                                         "cudaGetErrorString",
                                         "cudaGetDevice_",
                                         "cudaStreamIsCapturing",
                                         "cudaStreamGetCaptureInfo",
                                         "cudaStreamGetId",
                                         "cuCtxGet",
                                         "cuDeviceGetAttribute",
                                         "cuDevicePrimaryCtxGetState",
                                         "cuFuncGet",
                                         "cuGetError",
                                         "cuGetExportTable",
                                         "cuGetProcAddress",
                                         "cuKernelGet",
                                         "cuOccupancy",
                                         "cuPointerGetAttribute",
                                         "cuStreamGet",
                                         "cuStreamIsCapturing"};

struct Table : arena::Resident {
  Decoders decoders;
  std::unique_ptr<Api> apis[2][kMaxCallbacks];  // the driver's, then the runtime's
  std::atomic<bool> watches_last_error{false};
};

Table& table = *new Table;  // never destroyed, like the recorder
std::atomic<EnableCall> enable_call{nullptr};

bool erase(std::string& text, std::string_view part) {
  const size_t at = text.find(part);
  if (at != text.npos) text.erase(at, part.size());
  return at != text.npos;
}

const Decoder* decoder_named(std::string name, bool per_thread) {
  const Decoders& decoders = table.decoders;
  // The runtime's per-thread forms came in 7.0, and carry that version where their twins have an older one.
  if (per_thread && !decoders.count(name) && erase(name, "_v7000")) name += "_v3020";
  const auto found = decoders.find(name);
  return found == decoders.end() ? nullptr : &found->second;
}

// Callbacks are matched by name, so one build serves every CUPTI.
std::unique_ptr<Api> describe(std::string name, bool is_runtime, CUpti_CallbackId id) {
  for (std::string_view prefix : kIgnored) {
    if (name.rfind(prefix, 0) == 0) return nullptr;
  }
  auto api = std::make_unique<Api>();
  api->is_runtime = is_runtime;
  api->per_thread = erase(name, "_ptsz") || erase(name, "_ptds");
  const Decoder* decoder = decoder_named(name, api->per_thread);
  if (!decoder && !is_runtime) decoder = decoder_for_unknown(name, id);
  if (decoder) api->decoder = *decoder;
  const size_t start = name.find_first_not_of('_');
  api->text = start == name.npos ? name : name.substr(start, name.rfind("_v") - start);
  api->name.text = api->text.c_str();
  api->collects_error = api->text == "cudaGetLastError" || api->text == "cudaPeekAtLastError";
  return api;
}

void enable_all(EnableCall enable, bool collectors) {
  for (bool is_runtime : {false, true}) {
    for (CUpti_CallbackId id = 1; id < kMaxCallbacks; ++id) {
      const Api* api = table.apis[is_runtime][id].get();
      if (api && api->collects_error == collectors) enable(is_runtime, id);
    }
  }
}

}  // namespace

void describe_apis(const char* (*name_of)(bool is_runtime, CUpti_CallbackId id)) {
  for (auto add :
       {add_memory_decoders, add_copy_decoders, add_stream_decoders, add_graph_decoders, add_runtime_decoders}) {
    add(table.decoders);
  }
  for (bool is_runtime : {false, true}) {
    for (CUpti_CallbackId id = 1; id < kMaxCallbacks; ++id) {
      if (const char* name = name_of(is_runtime, id)) table.apis[is_runtime][id] = describe(name, is_runtime, id);
    }
  }
}

void on_call(Thread& thread, bool is_runtime, CUpti_CallbackId id, const CUpti_CallbackData& data) {
  Api* api = id < kMaxCallbacks ? table.apis[is_runtime][id].get() : nullptr;
  if (api) data.callbackSite == CUPTI_API_ENTER ? on_enter(thread, *api, data) : on_exit(thread, *api, data);
}

void start_listening(EnableCall enable) {
  Recorder& recorder = Recorder::get();
  enable_call = enable;
  table.watches_last_error = false;
  recorder.note("ordered", "1");
  if (find_driver() && !driver().cuFuncGetParamInfo.address) {
    recorder.notice("a driver older than CUDA 12.4 does not describe kernels' arguments, so only copies are checked.");
  }
  enable_all(enable, false);
}

void stop_listening() { enable_call = nullptr; }

bool is_subscribed() { return enable_call.load(std::memory_order_relaxed); }

void watch_last_error() {
  const EnableCall enable = enable_call;
  if (enable && !table.watches_last_error.exchange(true)) enable_all(enable, true);
}

}  // namespace allotrace
