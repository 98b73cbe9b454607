// A copy is longer than its target.
// expect: out-of-bounds
#include <cstdio>

int main(int argc, char**) {
    static char host[2000];
    char* block;
    cudaMalloc(&block, 1000);
    cudaMemcpy(block, host, argc > 1 ? 1000 : 2000, cudaMemcpyHostToDevice);  // culprit
    cudaFree(block);
    puts("result: right");
}
