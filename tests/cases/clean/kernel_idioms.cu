// Correct: kernels that use memory in ways that their arguments do not show.
// expect: nothing
// mode: kernels
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include <cstdio>

constexpr int N = 1024;
__device__ float module_table[N];
__device__ float* module_pointer;
__constant__ float* constant_pointer;

__global__ void fill(float* out, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = 1;
}
__global__ void use_module_variables(float* out) { out[threadIdx.x] = module_table[threadIdx.x]++; }
__global__ void keep(float* pointer) { module_pointer = pointer; }
__global__ void through_module_pointer() { module_pointer[threadIdx.x] = 2; }
__global__ void through_constant_pointer() { constant_pointer[threadIdx.x] = 2; }
__global__ void link(float** table, float* a, float* b) { table[0] = a, table[1] = b; }
__global__ void through_table(float** table) { table[blockIdx.x][threadIdx.x] += 1; }
__global__ void use_heap(float* out) {
    volatile float* own = static_cast<float*>(malloc(64));
    own[3] = 1, out[threadIdx.x] = own[3];
    free(const_cast<float*>(own));
    if (!threadIdx.x) printf("from the device %s\n", "with text");
}
__global__ void count(unsigned* total) { atomicAdd(total, 1); }
__global__ void add_halves(__half* odd) { atomicAdd(odd + threadIdx.x, __float2half(1)); }
__global__ void from_the_end(const float* end, float* out) { out[threadIdx.x] = end[-1 - int(threadIdx.x)]; }
__global__ void either(float* a, float* b) { (blockIdx.x ? b : a)[threadIdx.x] = 3; }
__global__ void write_then_read(float* scratch, float* out) {
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    scratch[grid.thread_rank()] = 1;
    grid.sync();
    out[grid.thread_rank()] = scratch[N - 1 - grid.thread_rank()];
}
__global__ void staged(float4* out, const float4* in) {
    __shared__ float4 tile[N / 4];
    __pipeline_memcpy_async(tile + threadIdx.x, in + threadIdx.x, sizeof *in);
    __pipeline_commit(), __pipeline_wait_prior(0);
    out[threadIdx.x] = tile[threadIdx.x];
}
struct alignas(16) Padded {
    double weight;
    int id;
};
__global__ void set_fields(Padded* items) { items[threadIdx.x].weight = 1, items[threadIdx.x].id = 2; }
__global__ void get_fields(const Padded* items, float* out) {
    const Padded item = items[threadIdx.x];
    out[threadIdx.x] = item.weight + item.id;
}

template <class Item = float>
Item* fresh(int count = N) {
    Item* block;
    return cudaMalloc(&block, count * sizeof(Item)), block;
}

int main() {
    float *a = fresh(), *b = fresh(), *c = fresh(), *d = fresh(), *out = fresh(), *scratch = fresh();
    use_module_variables<<<1, N>>>(out);
    keep<<<1, 1>>>(a), through_module_pointer<<<1, N>>>();
    cudaMemcpyToSymbol(constant_pointer, &b, sizeof b), through_constant_pointer<<<1, N>>>();
    float** table = fresh<float*>(2);
    link<<<1, 1>>>(table, a, b), through_table<<<2, N>>>(table);
    use_heap<<<1, 32>>>(out);
    from_the_end<<<1, N>>>(a + N, out);
    either<<<2, N>>>(c, d);
    void* arguments[] = {&scratch, &out};
    cudaLaunchCooperativeKernel(write_then_read, 4, N / 4, arguments);
    staged<<<1, N / 4>>>(fresh<float4>(N / 4), reinterpret_cast<float4*>(c));
    Padded* items = fresh<Padded>(64);
    set_fields<<<1, 64>>>(items), get_fields<<<1, 64>>>(items, out);
    __half* odd = fresh<__half>(7);
    cudaMemset(odd, 0, 14), add_halves<<<1, 7>>>(odd);

    unsigned* total = fresh<unsigned>(1);
    cudaMemset(total, 0, 4), cudaDeviceSynchronize();
    cudaStream_t streams[2];
    for (cudaStream_t& stream : streams) cudaStreamCreate(&stream), count<<<4, 64, 0, stream>>>(total);

    // A graph that is built by hand, and then pointed at another block.
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaGraphNode_t node;
    int n = N;
    void* parameters[] = {&c, &n};
    cudaKernelNodeParams launch{reinterpret_cast<void*>(fill), 1, 64, 0, parameters};
    cudaGraphCreate(&graph, 0), cudaGraphAddKernelNode(&node, graph, nullptr, 0, &launch);
    cudaGraphInstantiate(&executable, graph), cudaGraphLaunch(executable, streams[0]);
    float* later = fresh();
    parameters[0] = &later;
    cudaGraphExecKernelNodeSetParams(executable, node, &launch), cudaGraphLaunch(executable, streams[0]);
    from_the_end<<<1, N, 0, streams[0]>>>(later + N, out);

    unsigned counted = 0;
    float last = 0;
    cudaMemcpy(&counted, total, 4, cudaMemcpyDefault), cudaMemcpy(&last, b + N - 1, 4, cudaMemcpyDefault);
    puts(!cudaGetLastError() && counted == 512 && last == 3 ? "result: right" : "result: WRONG");
}
