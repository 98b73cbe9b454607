// Pinned memory is released with delete.
// expect: invalid-free
// mode: deep
#include <cstdio>

int main(int argc, char**) {
    float* values;
    cudaMallocHost(&values, 4096);
    if (argc > 1) cudaFreeHost(values);
    else delete[] values;  // culprit
    puts("result: right");
}
