// A kernel is given a block that cudaFree has already unmapped.
// expect: use-after-free
#include <cstdio>

__global__ void fill(float* out) { out[threadIdx.x] = 1; }

int main(int argc, char**) {
    float* block;
    cudaMalloc(&block, 1 << 24);
    if (argc == 1) cudaFree(block);
    fill<<<1, 256>>>(block);  // culprit
    puts(cudaDeviceSynchronize() == cudaSuccess ? "result: right" : "result: WRONG");
}
