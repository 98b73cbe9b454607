// The kernels that run before and after a watched launch, on its stream.
#include "around_launch.hpp"

using namespace allotrace::kernels;

extern "C" __global__ void before_launch(const __grid_constant__ Run run) {
  prepare(run, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

extern "C" __global__ void after_launch(const __grid_constant__ Run run) {
  __shared__ bool is_last;
  find_edges(run, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
  __threadfence();
  __syncthreads();
  if (!threadIdx.x) is_last = add(&run.counters->finished_ctas, 1u) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  publish(run, threadIdx.x, kThreads);
  fence();
  __syncthreads();
  if (!threadIdx.x) sign(run);
}
