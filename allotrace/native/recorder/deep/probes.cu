// The kernels of deep recording. They only read the program's memory. `make probes` compiles them to probes.ptx, which
// is checked in so that building allotrace needs no CUDA compiler.
#include "probe_layout.hpp"

using namespace allotrace::deep;

namespace {

constexpr uint32_t kShared = UINT32_MAX;  // a ticket: other work was already running on the block

// The first words, then ever longer strides (a slice begins at its pointer), then an even spread, then the last word.
// The jitter keeps the samples from all falling in one column.
__device__ uint64_t sample(uint32_t index, uint64_t words) {
  if (words <= kSamples || index < 32) return min(uint64_t{index}, words - 1);
  if (index == kSamples - 1) return words - 1;
  uint32_t jitter = index * 0x9E3779B1u;
  jitter = (jitter ^ jitter >> 15) * 0x85EBCA6Bu >> 16;
  if (index >= 128) return (words >> 7) * (index - 128) + ((words >> 7) * jitter >> 16);
  const uint64_t near = 32 * exp2f(log2f(words / 32.0f) * (index - 32) / 96);
  return min(near + jitter % 8, words - 1);
}

__device__ uint32_t read(const uint32_t* word) { return *static_cast<const volatile uint32_t*>(word); }

__device__ void publish(Answer* answer) {
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *static_cast<volatile uint32_t*>(&answer->is_done) = 1;
}

__device__ bool is_poison(const Scan& scan, uint64_t index) {
  if (index >= scan.count) return false;
  if (scan.width == scan.count) return scan.start[index] == kPoison;
  const uint64_t row = index / scan.width;
  return scan.start[row / scan.height * scan.slice + row % scan.height * scan.pitch + index % scan.width] == kPoison;
}

}  // namespace

extern "C" __global__ void before_work(const __grid_constant__ Watch watch) {
  const uint32_t i = threadIdx.x;
  if (i < watch.key_count) {
    Counter& counter = watch.counters[watch.keys[i]];
    const bool is_shared = atomicAdd(&counter.running, 1);
    const uint32_t ticket = atomicAdd(&counter.begun, 1) + 1;
    if (watch.scratch) watch.scratch->tickets[i] = is_shared ? kShared : ticket;
  } else if (i == kMaxKeys && watch.scratch) {
    const uint32_t ticket = read(&watch.counters[kAnyBlockKey].begun);
    watch.scratch->tickets[i] = read(&watch.counters[kAnyBlockKey].running) ? kShared : ticket;
  }
  __threadfence();
  __syncthreads();
  for (uint32_t t = 0; t < watch.target_count; ++t) {
    watch.scratch->before[t][i] = __ldcg(watch.starts[t] + sample(i, watch.words[t]));
  }
}

extern "C" __global__ void after_work(const __grid_constant__ Watch watch) {
  __shared__ unsigned long long first[kMaxTargets], last[kMaxTargets];
  __shared__ uint32_t counts[kMaxTargets], bytes[kMaxTargets], has_hole[kMaxTargets];
  const uint32_t i = threadIdx.x;
  if (i < kMaxTargets) first[i] = ~0ull, last[i] = counts[i] = bytes[i] = has_hole[i] = 0;
  __syncthreads();

  uint32_t changed = 0;
  for (uint32_t t = 0; t < watch.target_count; ++t) {
    const uint64_t at = sample(i, watch.words[t]);
    const uint32_t bits = __ldcg(watch.starts[t] + at) ^ watch.scratch->before[t][i];
    if (!bits) continue;
    changed |= 1u << t;
    atomicMin(&first[t], at);
    atomicMax(&last[t], at);
    atomicAdd(&counts[t], 1);
    atomicOr(&bytes[t], __vcmpne4(bits, 0) & 0x08040201);
  }
  __syncthreads();
  for (uint32_t t = 0; t < watch.target_count; ++t) {
    const uint64_t at = sample(i, watch.words[t]);
    if (!(changed >> t & 1) && first[t] < at && at < last[t]) has_hole[t] = 1;
  }
  __threadfence();
  __syncthreads();

  // If other work ran on the block meanwhile, the changes may be its own, and we report none.
  if (i < watch.target_count) {
    const uint32_t key = watch.key_of[i], *tickets = watch.scratch->tickets;
    const bool was_alone = tickets[key] == read(&watch.counters[watch.keys[key]].begun) &&
                           tickets[kMaxKeys] == read(&watch.counters[kAnyBlockKey].begun);
    const uint8_t lanes = bytes[i] * 0x01010101u >> 24;
    watch.answer->changes[i] = {first[i], last[i], was_alone ? counts[i] : 0, !has_hole[i], lanes};
  }
  __syncthreads();
  if (i < watch.key_count) atomicSub(&watch.counters[watch.keys[i]].running, 1);
  if (watch.answer) publish(watch.answer);
}

extern "C" __global__ void find_poison(const __grid_constant__ Scan scan) {
  Edges& edges = scan.scratch->edges;
  const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
  for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i <= scan.count; i += threads) {
    if (is_poison(scan, i) == (i && is_poison(scan, i - 1))) continue;
    for (uint32_t w = 0; w < kWindows && i <= scan.count >> kWindowShift * w; ++w) {
      if (read(&edges.counts[w]) > kMaxEdges) continue;
      if (const uint32_t slot = atomicAdd(&edges.counts[w], 1); slot < kMaxEdges) edges.at[w][slot] = i;
    }
  }
}

extern "C" __global__ void report_poison(const __grid_constant__ Scan scan) {
  Edges& edges = scan.scratch->edges;
  const uint32_t i = threadIdx.x;
  for (uint32_t w = 0; w < kWindows; ++w) {
    if (i < edges.counts[w]) scan.answer->edges.at[w][i] = edges.at[w][i];
  }
  __syncthreads();
  if (i < kWindows) scan.answer->edges.counts[i] = edges.counts[i], edges.counts[i] = 0;
  publish(scan.answer);
}
