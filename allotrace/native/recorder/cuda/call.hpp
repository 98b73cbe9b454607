// What a decoder has to work with: it turns one CUDA function's parameters into events.
#pragma once

#include <cupti.h>

#include <functional>
#include <initializer_list>

#include "handles.hpp"

namespace allotrace {

class Call {
 public:
  Call(Thread& thread, OpenCall& open, bool per_thread, const char* symbol)
      : thread(thread), symbol(symbol), open_(open), per_thread_(per_thread) {}

  Event& add(Op op, uint32_t flags = 0);
  Event& add(Op op, const void* stream, uint32_t flags);
  Event& on_stream(Op op, const void* stream) { return add(op, stream, 0); }
  Event& on_event(Op op, const void* event);
  Api& api() const { return *open_.api; }
  size_t count() const { return open_.count; }
  Event& event(size_t index) { return open_.events[index]; }
  Event& first() { return event(0); }

  Event& alloc(uint64_t size, Memory memory, uint32_t flags = 0);
  Event& alloc_async(uint64_t size, const void* stream);
  // Once the call has returned: gives the first event its address, and puts the block on the map.
  void allocated(uint64_t address, bool write_combined = false);
  Event& free(uint64_t address);
  Event& free_async(uint64_t address, const void* stream);

  // A range of memory, as a prefetch, an advice or a memset takes one.
  Event& range(Event& event, uint64_t address, uint64_t size);
  // With no stream, these are the synchronous forms.
  using Stream = std::optional<const void*>;
  Event& copy(uint64_t target, uint64_t source, uint64_t size, Stream stream = {});
  Event& copy(uint64_t target, uint64_t source, const Shape& shape, Stream stream = {});
  Event& memset(uint64_t target, uint64_t size, Stream stream = {});
  Event& memset(uint64_t target, const Shape& shape, Stream stream = {});

  Thread& thread;
  const char* const symbol;
  // Set while a graph's nodes are described: events then belong to that graph, and to no stream.
  int32_t graph = kNone;
  // Set by an `after` that changes the events, so that they are written again, after all that happened meanwhile.
  bool changed = false;

 private:
  OpenCall& open_;
  const bool per_thread_;
};

struct Decoder {
  std::function<void(Call&, const void*)> before;
  std::function<void(Call&, const void*)> after;  // only for a driver call that succeeded
};

// One of CUPTI's callbacks.
struct Api : arena::Resident {
  Name name;
  Decoder decoder;  // empty for a call that is recorded only if it fails
  bool is_runtime = false, per_thread = false, collects_error = false;
  std::string text;
  std::atomic<Epoch> announced_in{0};  // the last recording that was told that this call is unknown
};

// By CUPTI's name for the function, less `_ptsz` or `_ptds`: those forms take the same parameters.
class Decoders : public std::unordered_map<std::string, Decoder> {
 public:
  template <class Parameters, class Before>
  void on(std::initializer_list<const char*> names, Before before) {
    for (const char* name : names) (*this)[name].before = typed<Parameters>(before);
  }

  template <class Parameters, class Before, class After>
  void on(std::initializer_list<const char*> names, Before before, After after) {
    for (const char* name : names) (*this)[name] = {typed<Parameters>(before), typed<Parameters>(after)};
  }

 private:
  template <class Parameters, class Step>
  static auto typed(Step step) {
    return [step](Call& call, const void* parameters) { step(call, *static_cast<const Parameters*>(parameters)); };
  }
};

// ON(cuMemFree_v2, before[, after]) decodes that function, with CUPTI's struct of its parameters.
#define ON(function, ...) decoders.on<function##_params>({#function}, __VA_ARGS__)

inline uint64_t word(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }
inline uint64_t word(CUdeviceptr pointer) { return pointer; }

void add_memory_decoders(Decoders& decoders);
void add_copy_decoders(Decoders& decoders);
void add_stream_decoders(Decoders& decoders);
void add_graph_decoders(Decoders& decoders);
void add_runtime_decoders(Decoders& decoders);

void decode_values(Call& call, CUstream stream, const CUstreamBatchMemOpParams* operations, unsigned count);
void decode_copy_3d(Call& call, const CUDA_MEMCPY3D& copy, Call::Stream stream);
// A prefetch's or an advice's target: the device, or -1 for the host.
inline int64_t location_of(const CUmemLocation& place) {
  return place.type == CU_MEM_LOCATION_TYPE_DEVICE ? place.id : -1;
}

}  // namespace allotrace
