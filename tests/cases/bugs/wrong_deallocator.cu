// Pinned memory is given to cudaFree.
// expect: invalid-free
#include <cstdio>

int main(int argc, char**) {
    float* block;
    cudaMallocHost(&block, 4096);
    if (argc > 1) cudaFreeHost(block);
    else cudaFree(block);  // culprit
    puts("result: right");
}
