// A launch asks for too many threads, nobody checks, and the program downloads what was there before.
// expect: ignored-error
#include <cstdio>

__global__ void fill(float* out) { out[threadIdx.x] = 1; }

int main(int argc, char**) {
    float *block, first;
    cudaMalloc(&block, 8192);
    cudaMemset(block, 0, 8192);
    fill<<<1, argc > 1 ? 1024 : 2048>>>(block);  // culprit
    cudaMemcpy(&first, block, 4, cudaMemcpyDefault);
    puts(first == 1 ? "result: right" : "result: WRONG");
    cudaFree(block);
}
