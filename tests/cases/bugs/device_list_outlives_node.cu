// One kernel links a buffer into a structure on the device, and another follows the link after the buffer has gone.
// expect: use-after-free
// mode: kernels
#include <cstdio>

struct Head {
    float* next;
    float sum;
};

__global__ void link(Head* head, float* next) { *head = {next, 0}, next[threadIdx.x] = 1; }
__global__ void total(Head* head) { atomicAdd(&head->sum, head->next[threadIdx.x]); }

int main(int argc, char**) {
    Head* head;
    float *kept, *node;
    cudaMalloc(&head, sizeof *head), cudaMallocAsync(&kept, 1000, 0), cudaMallocAsync(&node, 4096, 0);
    link<<<1, 64>>>(head, node);
    if (argc == 1) cudaFreeAsync(node, 0);
    total<<<1, 64>>>(head);  // culprit
    puts(cudaDeviceSynchronize() == cudaSuccess ? "result: right" : "result: WRONG");
}
