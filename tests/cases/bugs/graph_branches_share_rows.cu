// Two branches of a graph run one kernel on rows that overlap, which only its offset argument shows.
// expect: data-race
// mode: kernels
#include <cstdio>

__global__ void fill_rows(float* matrix, int first_row) { matrix[(first_row + blockIdx.x) * 256 + threadIdx.x] = first_row; }

int main(int argc, char**) {
    float* matrix;
    cudaStream_t main, side;
    cudaEvent_t fork, join;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaMalloc(&matrix, 64 * 256 * sizeof(float));
    cudaStreamCreate(&main), cudaStreamCreate(&side), cudaEventCreate(&fork), cudaEventCreate(&join);
    cudaStreamBeginCapture(main, cudaStreamCaptureModeGlobal);
    cudaEventRecord(fork, main), cudaStreamWaitEvent(side, fork);
    fill_rows<<<32, 256, 0, main>>>(matrix, 0);
    fill_rows<<<32, 256, 0, side>>>(matrix, argc == 1 ? 31 : 32);  // culprit
    cudaEventRecord(join, side), cudaStreamWaitEvent(main, join);
    cudaStreamEndCapture(main, &graph), cudaGraphInstantiate(&executable, graph);
    for (int i = 0; i < 3; ++i) cudaGraphLaunch(executable, main);
    puts(cudaDeviceSynchronize() == cudaSuccess ? "result: right" : "result: WRONG");
}
