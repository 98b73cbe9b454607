// The driver's graphs. A graph that is just as its capture left it is known from the captured calls. Any other is
// read back from the driver when it is instantiated, which covers every way of building or editing one.
#include "arguments.hpp"
#include "call.hpp"
#include "other_releases.hpp"
#include "recorder/kernels/kernels.hpp"

namespace allotrace {
namespace {

constexpr int kMaxNesting = 8;

// A call that edits a node does not name its graph, so any captured graph may have changed.
struct UneditedCaptures : std::unordered_map<CUgraph, int32_t> {};

void describe_nodes(Call& call, CUgraph graph, int nesting);

void describe_node(Call& call, CUgraphNode node, int nesting) {
  const Driver& d = driver();
  CUgraphNodeType type;
  CUevent event;
  if (d.cuGraphNodeGetType(node, &type) != CUDA_SUCCESS) return;
  if (CUDA_KERNEL_NODE_PARAMS k{}; type == CU_GRAPH_NODE_TYPE_KERNEL && !d.cuGraphKernelNodeGetParams_v2(node, &k)) {
    const CUfunction function = k.func ? k.func : reinterpret_cast<CUfunction>(k.kern);
    scan_launch(call.thread, call.add(Op::Launch), function, nullptr, {k.gridDimX, k.gridDimY}, k.kernelParams,
                k.extra);
    kernels::note_kernel(call.count() - 1, function, node);
  } else if (CUDA_MEMCPY3D c{}; type == CU_GRAPH_NODE_TYPE_MEMCPY && !d.cuGraphMemcpyNodeGetParams(node, &c)) {
    decode_copy_3d(call, c, nullptr);
  } else if (CUDA_MEMSET_NODE_PARAMS m{};
             type == CU_GRAPH_NODE_TYPE_MEMSET && !d.cuGraphMemsetNodeGetParams(node, &m)) {
    call.memset(m.dst, Shape{int64_t(m.width * m.elementSize), int64_t(m.height), 1, int64_t(m.pitch)}, nullptr);
  } else if (type == CU_GRAPH_NODE_TYPE_EVENT_RECORD && !d.cuGraphEventRecordNodeGetEvent(node, &event)) {
    call.on_event(Op::EventRecord, event).flags |= flag::External;
  } else if (type == CU_GRAPH_NODE_TYPE_WAIT_EVENT && !d.cuGraphEventWaitNodeGetEvent(node, &event)) {
    call.on_event(Op::StreamWait, event).flags |= flag::External;
  } else if (type == CU_GRAPH_NODE_TYPE_HOST) {
    call.add(Op::HostFunction);
  } else if (CUgraph child; type == CU_GRAPH_NODE_TYPE_GRAPH && !d.cuGraphChildGraphNodeGetGraph(node, &child)) {
    describe_nodes(call, child, nesting + 1);
  } else if (CUDA_BATCH_MEM_OP_NODE_PARAMS b{};
             type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP && !d.cuGraphBatchMemOpNodeGetParams(node, &b)) {
    decode_values(call, nullptr, b.paramArray, b.count);
  } else if (type == CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT) {
    call.add(Op::WaitValue);
  } else if (type != CU_GRAPH_NODE_TYPE_EMPTY && type != CU_GRAPH_NODE_TYPE_MEM_ALLOC &&
             type != CU_GRAPH_NODE_TYPE_MEM_FREE) {
    call.add(Op::Launch, flag::Truncated);  // work that we cannot read
  }
}

void describe_nodes(Call& call, CUgraph graph, int nesting) {
  size_t count = 0;
  if (nesting > kMaxNesting || driver().cuGraphGetNodes(graph, nullptr, &count) != CUDA_SUCCESS || !count) return;
  std::vector<CUgraphNode> nodes(count);
  if (driver().cuGraphGetNodes(graph, nodes.data(), &count) != CUDA_SUCCESS) return;
  for (size_t i = 0; i < std::min(count, nodes.size()); ++i) describe_node(call, nodes[i], nesting);
}

void take_work(Call& call, int32_t executable, CUgraph graph) {
  int32_t source = kNone;
  {
    const Lock lock(Recorder::get().mutex());
    const auto& captures = state<UneditedCaptures>(lock);
    if (const auto found = captures.find(graph); found != captures.end()) source = found->second;
  }
  call.first().graph = executable;
  call.first().value = call.graph = source != kNone ? source : new_graph_id(graph);
  if (source == kNone) describe_nodes(call, graph, 0);
  call.changed = true;
}

void forget(CUgraph graph) {
  const Lock lock(Recorder::get().mutex());
  state<UneditedCaptures>(lock).erase(graph);
}

// A node's block has its address from the start, and the graph gives it memory at each launch.
void add_memory_nodes(Decoders& decoders) {
  constexpr uint32_t kFlags = flag::Async | flag::GraphPool;
  const auto allocate = [](Call& c, size_t size) { c.alloc(size, Memory::Device, kFlags); };
  const auto free = [](Call& c, CUdeviceptr address) { c.free(address).flags |= kFlags; };
  ON(
      cuGraphAddMemAllocNode,
      [=](Call& c, auto& p) { forget(p.hGraph), allocate(c, p.nodeParams ? p.nodeParams->bytesize : 0); },
      [](Call& c, auto& p) { c.allocated(p.nodeParams->dptr); });
  ON(cuGraphAddMemFreeNode, [=](Call& c, auto& p) { forget(p.hGraph), free(c, p.dptr); });
  const auto add = [=](Call& c, auto& p) {
    forget(p.hGraph);
    if (p.nodeParams && p.nodeParams->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) allocate(c, p.nodeParams->alloc.bytesize);
    if (p.nodeParams && p.nodeParams->type == CU_GRAPH_NODE_TYPE_MEM_FREE) free(c, p.nodeParams->free.dptr);
  };
  const auto added = [](Call& c, auto& p) {
    if (c.count() && c.first().op == Op::Alloc) c.allocated(p.nodeParams->alloc.dptr);
  };
  ON(cuGraphAddNode, add, added);
  decoders.on<cuGraphAddNode_v2_params>({"cuGraphAddNode_v2", "cuGraphAddNode_v3"}, add, added);
}

void add_edits(Decoders& decoders) {
  // Each of these begins with the node that it makes, and then the graph.
  decoders.on<cuGraphAddEmptyNode_params>(
      {"cuGraphAddKernelNode", "cuGraphAddKernelNode_v2", "cuGraphAddMemcpyNode", "cuGraphAddMemsetNode",
       "cuGraphAddHostNode", "cuGraphAddChildGraphNode", "cuGraphAddEventRecordNode", "cuGraphAddEventWaitNode",
       "cuGraphAddBatchMemOpNode", "cuGraphAddExternalSemaphoresWaitNode"},
      [](Call&, auto& p) { forget(p.hGraph); });
  ON(
      cuGraphClone, [](Call&, auto&) {},
      [](Call&, auto& p) {
        const Lock lock(Recorder::get().mutex());
        auto& captures = state<UneditedCaptures>(lock);
        const auto found = captures.find(p.originalGraph);
        const int32_t source = found == captures.end() ? kNone : found->second;
        captures[*p.phGraphClone] = source;
      });
  decoders.on<char>(
      {"cuGraphKernelNodeSetParams", "cuGraphKernelNodeSetParams_v2", "cuGraphMemcpyNodeSetParams",
       "cuGraphMemsetNodeSetParams", "cuGraphNodeSetParams", "cuGraphNodeSetParams_v2", "cuGraphDestroyNode",
       "cuGraphBatchMemOpNodeSetParams", "cuGraphEventRecordNodeSetEvent", "cuGraphEventWaitNodeSetEvent"},
      [](Call&, auto&) {
        const Lock lock(Recorder::get().mutex());
        state<UneditedCaptures>(lock).clear();
      });
  // Each of these begins with the executable graph, which cannot be read back.
  decoders.on<cuGraphExecDestroy_params>(
      {"cuGraphExecKernelNodeSetParams", "cuGraphExecKernelNodeSetParams_v2", "cuGraphExecMemcpyNodeSetParams",
       "cuGraphExecMemsetNodeSetParams", "cuGraphExecChildGraphNodeSetParams", "cuGraphExecNodeSetParams",
       "cuGraphExecEventRecordNodeSetEvent", "cuGraphExecEventWaitNodeSetEvent", "cuGraphNodeSetEnabled",
       "cuGraphExecBatchMemOpNodeSetParams"},
      [](Call& c, auto& p) {
        Event& event = c.add(Op::GraphInstantiate);
        event.graph = graph_id(p.hGraphExec), event.value = kNone;
      });
  ON(cuGraphDestroy, [](Call&, auto& p) { forget(p.hGraph), kernels::note_destroyed(p.hGraph); });
}

}  // namespace

void add_graph_decoders(Decoders& decoders) {
  decoders.on<cuStreamBeginCapture_v2_params>({"cuStreamBeginCapture", "cuStreamBeginCapture_v2"},
                                              [](Call& c, auto& p) { c.on_stream(Op::CaptureBegin, p.hStream); });
  const auto begin_into = [](Call& c, auto& p) {
    c.on_stream(Op::CaptureBegin, p.hStream);
    const Lock lock(Recorder::get().mutex());
    state<UneditedCaptures>(lock)[p.hGraph] = kNone;  // it may hold more than this capture
  };
  ON(cuStreamBeginCaptureToGraph, begin_into);
  decoders.on<BeginRecapture>({"cuStreamBeginRecaptureToGraph"}, begin_into);
  // It names nodes, which the captured calls do not, so the order that it adds is not known.
  decoders.on<cuStreamUpdateCaptureDependencies_params>(
      {"cuStreamUpdateCaptureDependencies", "cuStreamUpdateCaptureDependencies_v2"},
      [](Call& c, auto& p) { c.add(Op::Call, p.hStream, flag::Truncated); });
  ON(
      cuStreamEndCapture, [](Call& c, auto& p) { c.on_stream(Op::CaptureEnd, p.hStream); },
      [](Call& c, auto& p) {
        if (!p.phGraph) return;
        c.first().graph = new_graph_id(*p.phGraph);
        c.changed = true;
        const Lock lock(Recorder::get().mutex());
        state<UneditedCaptures>(lock).try_emplace(*p.phGraph, c.first().graph);
      });

  const auto instantiate = [](Call& c, auto&) { c.add(Op::GraphInstantiate).value = kNone; };
  decoders.on<cuGraphInstantiateWithFlags_params>(
      {"cuGraphInstantiate", "cuGraphInstantiate_v2", "cuGraphInstantiateWithFlags", "cuGraphInstantiateWithParams"},
      instantiate, [](Call& c, auto& p) {
        take_work(c, new_graph_id(*p.phGraphExec), p.hGraph);
        kernels::note_instantiated(*p.phGraphExec, p.hGraph);
      });
  decoders.on<cuGraphExecUpdate_v2_params>({"cuGraphExecUpdate", "cuGraphExecUpdate_v2"}, instantiate,
                                           [](Call& c, auto& p) { take_work(c, graph_id(p.hGraphExec), p.hGraph); });
  decoders.on<cuGraphLaunch_params>(
      {"cuGraphLaunch"}, [](Call& c, auto& p) { c.on_stream(Op::GraphLaunch, p.hStream).graph = graph_id(p.hGraph); });
  ON(cuGraphExecDestroy, [](Call& c, auto& p) { c.add(Op::GraphDestroy).graph = graph_id(p.hGraphExec); });
  add_memory_nodes(decoders);
  add_edits(decoders);
}

}  // namespace allotrace
