// The source of lines.cubin, which was built in a folder /tmp/lines by:
//   nvcc -cubin -arch=sm_90 -lineinfo lines.cu

__device__ __forceinline__ void put(float* values, int i) {
  const float one = 1;
  values[i] = one;
}

extern "C" __global__ void a(float* values, int n) {
  const int i = threadIdx.x;
  put(values, i);
  atomicAdd(values + n, 2.f);
}

__global__ void b(float* out, const float* in) { out[threadIdx.x] = in[threadIdx.x]; }
