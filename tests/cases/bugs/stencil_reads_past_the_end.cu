// The last thread reads its right neighbour, which does not exist.
// expect: out-of-bounds
// mode: kernels
#include <cstdio>

__global__ void differences(float* out, const float* in, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[i + 1] - in[i];
}

int main(int argc, char**) {
    float *in, *out;
    cudaMalloc(&in, 4000), cudaMalloc(&out, 4000), cudaMemset(in, 0, 4000);
    differences<<<4, 256>>>(out, in, argc == 1 ? 1000 : 999);  // culprit
    puts(cudaDeviceSynchronize() == cudaSuccess ? "result: right" : "result: WRONG");
}
