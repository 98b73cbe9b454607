// Correct: many ways of ordering work, and the arguments that look like bugs and are not.
// expect: nothing
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define CHECK(call) \
    if ((call) != cudaSuccess) std::printf("result: WRONG at line %d\n", __LINE__), std::exit(1)

constexpr int N = 1 << 14, BYTES = N * sizeof(float);
__device__ float* hidden;

__global__ void add_at(float* all, int offset) { all[offset + blockIdx.x * blockDim.x + threadIdx.x] += 1; }
__global__ void fill_range(float* begin, float* end) {
    for (float* p = begin + threadIdx.x; p < end; p += blockDim.x) *p = 1;
}
__global__ void fill_through(float** table) { table[blockIdx.x][threadIdx.x] = 1; }
__global__ void fill_hidden() { hidden[threadIdx.x] = 1; }
__global__ void move(float* out, const float* in, const void* /* unused */) { out[threadIdx.x] = in[threadIdx.x]; }

int main() {
    cudaStream_t s[4], blocking;
    for (auto& stream : s) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaStreamCreate(&blocking));
    cudaEvent_t event;
    CHECK(cudaEventCreate(&event));
    float *pinned, *all, *other;
    std::vector<float> host(4 * N);
    CHECK(cudaMallocHost(&pinned, 4 * BYTES));
    CHECK(cudaMalloc(&all, 4 * BYTES));
    CHECK(cudaMalloc(&other, BYTES));

    // Chunks that share a base pointer.
    for (int i = 0; i < 4; ++i) {
        CHECK(cudaMemcpyAsync(all + i * N, pinned + i * N, BYTES, cudaMemcpyDefault, s[i]));
        add_at<<<N / 256, 256, 0, s[i]>>>(all, i * N);
        CHECK(cudaMemcpyAsync(pinned + i * N, all + i * N, BYTES, cudaMemcpyDefault, s[i]));
    }
    CHECK(cudaDeviceSynchronize());

    // Chunks given as ranges, so that one's end is the next one's start.
    for (int i = 0; i < 4; ++i) {
        fill_range<<<1, 256, 0, s[i]>>>(all + i * N, all + (i + 1) * N);
        CHECK(cudaMemcpyAsync(pinned + i * N, all + i * N, BYTES, cudaMemcpyDefault, s[i]));
    }
    CHECK(cudaDeviceSynchronize());

    // The end of a stream-ordered block is its freed neighbour's start.
    float *left, *right;
    CHECK(cudaMallocAsync(&left, BYTES, s[0]));
    CHECK(cudaMallocAsync(&right, BYTES, s[0]));
    CHECK(cudaFreeAsync(right, s[0]));
    fill_range<<<1, 256, 0, s[0]>>>(left, left + N);
    CHECK(cudaFreeAsync(left, s[0]));

    // Interleaved columns, on two streams.
    for (int i = 0; i < 2; ++i) CHECK(cudaMemcpy2DAsync(all + 16 * i, 128, pinned, 64, 64, 100, cudaMemcpyDefault, s[i]));
    for (int i = 0; i < 2; ++i) CHECK(cudaStreamSynchronize(s[i]));

    // The legacy stream, the per-thread stream, a query and a host function.
    add_at<<<1, 256, 0, blocking>>>(all, 0);
    CHECK(cudaMemcpyAsync(pinned, all, 4 * BYTES, cudaMemcpyDefault, 0));
    std::thread([&] { add_at<<<1, 256, 0, cudaStreamPerThread>>>(all, 0); cudaEventRecord(event, cudaStreamPerThread); }).join();
    while (cudaEventQuery(event) == cudaErrorNotReady) continue;
    CHECK(cudaMemsetAsync(all, 0, 4 * BYTES, s[0]));
    static std::atomic<bool> done;
    CHECK(cudaLaunchHostFunc(s[0], [](void*) { done = true; }, nullptr));
    while (!done) continue;
    CHECK(cudaMemcpyAsync(pinned, all, 4 * BYTES, cudaMemcpyDefault, s[1]));

    // Blocks that are written only through pointers held elsewhere, and a host pointer that is never followed.
    float *a, *b, **table;
    CHECK(cudaMalloc(&a, 1024));
    CHECK(cudaMalloc(&b, 1024));
    CHECK(cudaMalloc(&table, 8));
    CHECK(cudaMemcpy(table, &a, 8, cudaMemcpyDefault));
    CHECK(cudaMemcpyToSymbol(hidden, &b, 8));
    fill_through<<<1, 256>>>(table);
    fill_hidden<<<1, 256>>>();
    CHECK(cudaMemcpy(host.data(), a, 1024, cudaMemcpyDefault));
    CHECK(cudaMemcpy(host.data(), b, 1024, cudaMemcpyDefault));
    move<<<1, 256>>>(other, a, host.data());
    CHECK(cudaDeviceSynchronize());

    // A captured graph with two branches and memory of its own, and one built by hand.
    cudaGraph_t graph, built;
    cudaGraphExec_t executable;
    float* scratch;
    CHECK(cudaStreamBeginCapture(s[0], cudaStreamCaptureModeGlobal));
    CHECK(cudaMallocAsync(&scratch, BYTES, s[0]));
    CHECK(cudaEventRecord(event, s[0]));
    CHECK(cudaStreamWaitEvent(s[1], event));
    move<<<1, 256, 0, s[1]>>>(scratch, a, nullptr);
    CHECK(cudaEventRecord(event, s[1]));
    CHECK(cudaStreamWaitEvent(s[0], event));
    CHECK(cudaMemcpyAsync(other, scratch, 1024, cudaMemcpyDefault, s[0]));
    CHECK(cudaFreeAsync(scratch, s[0]));
    CHECK(cudaStreamEndCapture(s[0], &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    for (int i = 0; i < 4; ++i) CHECK(cudaGraphLaunch(executable, s[i]));
    CHECK(cudaStreamSynchronize(s[3]));
    cudaGraphNode_t child, record;
    CHECK(cudaGraphCreate(&built, 0));
    int offset = 0;
    void* arguments[] = {&all, &offset};
    cudaKernelNodeParams kernel{(void*)add_at, 1, 256, 0, arguments};
    CHECK(cudaGraphAddKernelNode(&child, built, nullptr, 0, &kernel));
    CHECK(cudaGraphAddEventRecordNode(&record, built, &child, 1, event));
    CHECK(cudaGraphInstantiate(&executable, built));
    CHECK(cudaGraphLaunch(executable, s[0]));
    CHECK(cudaStreamWaitEvent(s[1], event));
    CHECK(cudaMemcpyAsync(pinned, all, 4 * BYTES, cudaMemcpyDefault, s[1]));

    // Pitched, 3D and registered memory; and a failure that is handled.
    cudaPitchedPtr volume;
    CHECK(cudaMalloc3D(&volume, {100, 8, 4}));
    CHECK(cudaMemset3D(volume, 0, {100, 8, 4}));
    cudaMemcpy3DParms copy{};
    copy.srcPtr = volume, copy.dstPtr = {host.data(), 100, 100, 8}, copy.extent = {100, 8, 4}, copy.kind = cudaMemcpyDefault;
    CHECK(cudaMemcpy3D(&copy));
    CHECK(cudaHostRegister(host.data(), BYTES, 0));
    CHECK(cudaMemcpyPeerAsync(other, 0, a, 0, 1024, s[2]));
    CHECK(cudaMemcpyAsync(host.data(), other, 1024, cudaMemcpyDefault, s[2]));
    CHECK(cudaStreamSynchronize(s[2]));
    CHECK(cudaHostUnregister(host.data()));
    CHECK(cudaMemcpy(host.data(), a, 1024, cudaMemcpyDefault));
    void* huge;
    if (cudaMalloc(&huge, size_t{1} << 50) != cudaSuccess) cudaGetLastError(), cudaMalloc(&huge, 1 << 20);
    for (void* block : {(void*)all, (void*)other, (void*)a, (void*)b, (void*)table, volume.ptr, huge}) CHECK(cudaFree(block));
    CHECK(cudaFreeHost(pinned));
    CHECK(cudaGetLastError());
    std::puts("result: right");
}
