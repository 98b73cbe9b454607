// Graphs that get their order and their memory in other ways than by captured events.
// expect: nothing
#include <cuda.h>

#include <cstdio>
#include <cstdlib>

#define OK(call) \
  if (int error = (call)) std::exit((std::fprintf(stderr, "line %d: error %d\n", __LINE__, error), 1))

constexpr size_t kBytes = 1 << 16;
cudaStream_t a, b;
cudaEvent_t event;
char *source, *middle, *target;

__global__ void fill(char* out) { out[threadIdx.x] = 1; }

template <class Function>
Function* driver(const char* name) {
  void* function;
  OK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(function);
}

void follow(cudaStream_t waiter, cudaStream_t other) {
  OK(cudaEventRecord(event, other));
  OK(cudaStreamWaitEvent(waiter, event));
}

template <class Work>
cudaGraph_t capture(Work work) {
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(a, cudaStreamCaptureModeGlobal));
  work();
  OK(cudaStreamEndCapture(a, &graph));
  return graph;
}

void launch(cudaGraph_t graph) {
  cudaGraphExec_t executable;
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphLaunch(executable, a));
}

void produce(cudaStream_t on) { OK(cudaMemcpyAsync(middle, source, kBytes, cudaMemcpyDefault, on)); }
void consume(cudaStream_t on) { OK(cudaMemcpyAsync(target, middle, kBytes, cudaMemcpyDefault, on)); }

void dependencies_by_node() {
  launch(capture([] {
    follow(b, a);
    produce(a);
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t* nodes;
    size_t count;
    OK(cudaStreamGetCaptureInfo(a, &status, nullptr, nullptr, &nodes, nullptr, &count));
    OK(cudaStreamUpdateCaptureDependencies(b, const_cast<cudaGraphNode_t*>(nodes), nullptr, count));
    consume(b);
    follow(a, b);
  }));
}

void value_out_of_a_graph() {
  CUdeviceptr flag;
  OK(cudaMalloc(reinterpret_cast<void**>(&flag), 4));
  OK(cudaMemsetAsync(reinterpret_cast<void*>(flag), 0, 4, a));
  OK(cudaStreamSynchronize(a));
  launch(capture([=] {
    produce(a);
    OK(driver<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32")(a, flag, 2, 0));
  }));
  OK(driver<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32")(b, flag, 6, CU_STREAM_WAIT_VALUE_AND));
  consume(b);
}

void cloned_graph() {
  cudaGraph_t clone, graph = capture([] { fill<<<1, 32, 0, a>>>(middle); });
  OK(cudaGraphClone(&clone, graph));
  launch(clone);
}

void allocation_node() {
  cudaGraph_t graph;
  cudaGraphNode_t allocation, memset;
  cudaMemAllocNodeParams block{};
  block.poolProps.allocType = cudaMemAllocationTypePinned;
  block.poolProps.location.type = cudaMemLocationTypeDevice;
  block.bytesize = kBytes;
  OK(cudaGraphCreate(&graph, 0));
  OK(cudaGraphAddMemAllocNode(&allocation, graph, nullptr, 0, &block));
  const cudaMemsetParams ones{block.dptr, 0, 1, 1, kBytes, 1};
  OK(cudaGraphAddMemsetNode(&memset, graph, &allocation, 1, &ones));
  launch(graph);
  OK(cudaMemcpyAsync(target, block.dptr, kBytes, cudaMemcpyDefault, a));
  OK(cudaFreeAsync(block.dptr, a));
}

int main() {
  for (cudaStream_t* stream : {&a, &b}) OK(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
  OK(cudaEventCreate(&event));
  for (char** block : {&source, &middle, &target}) OK(cudaMalloc(block, kBytes));
  OK(cudaMemsetAsync(source, 1, kBytes, a));
  for (auto idiom : {dependencies_by_node, value_out_of_a_graph, cloned_graph, allocation_node}) {
    idiom();
    OK(cudaDeviceSynchronize());
  }
  std::puts("result: right");
}
