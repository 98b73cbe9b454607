// NVIDIA's Sanitizer API. It and CUPTI exclude each other, and once subscribed we stay so.
#pragma once

#include <sanitizer_callbacks.h>

#include <string>

namespace allotrace::kernels {

#define ALLOTRACE_SANITIZER_FUNCTIONS(F) \
  F(sanitizerAddPatches)                 \
  F(sanitizerEnableCallback)             \
  F(sanitizerGetFunctionPcAndSize)       \
  F(sanitizerPatchInstructions)          \
  F(sanitizerPatchModule)                \
  F(sanitizerSetLaunchCallbackData)      \
  F(sanitizerSubscribe)                  \
  F(sanitizerUnpatchModule)

struct Sanitizer {
#define F(name) decltype(&::name) name = nullptr;
  ALLOTRACE_SANITIZER_FUNCTIONS(F)
#undef F
};

const Sanitizer& sanitizer();

// Returns why it cannot, or nothing.
std::string subscribe_to_sanitizer(const std::string& library);
bool has_sanitizer();
void listen_to_calls();

// What the patches of a launch are given, or null; kernels.cpp answers. `node` is null outside a graph.
const void* data_for(const Sanitizer_LaunchData& launch, CUgraphNode node);

// Whether the driver holds this address for itself or for a module's variable.
bool is_drivers_memory(uint64_t address);

// Made by `make patches`.
extern const unsigned char kPatches[], kHelpers[];

}  // namespace allotrace::kernels
