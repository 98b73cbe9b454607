// The driver's graphs. A graph that is just as its capture left it is known from the captured calls. Any other is
// read back from the driver when it is instantiated, which covers every way of building or editing one.
#include "arguments.hpp"
#include "call.hpp"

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
    scan_launch(call.thread, call.add(Op::Launch), function, nullptr, k.kernelParams, k.extra);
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
  } else if (type != CU_GRAPH_NODE_TYPE_EMPTY) {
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

void add_edits(Decoders& decoders) {
  // Each of these begins with the node that it makes, and then the graph.
  decoders.on<cuGraphAddEmptyNode_params>(
      {"cuGraphAddKernelNode", "cuGraphAddKernelNode_v2", "cuGraphAddMemcpyNode", "cuGraphAddMemsetNode",
       "cuGraphAddHostNode", "cuGraphAddChildGraphNode", "cuGraphAddEventRecordNode", "cuGraphAddEventWaitNode",
       "cuGraphAddBatchMemOpNode", "cuGraphAddNode", "cuGraphAddNode_v2"},
      [](Call&, auto& p) { forget(p.hGraph); });
  decoders.on<char>({"cuGraphKernelNodeSetParams", "cuGraphKernelNodeSetParams_v2", "cuGraphMemcpyNodeSetParams",
                     "cuGraphMemsetNodeSetParams", "cuGraphNodeSetParams", "cuGraphDestroyNode",
                     "cuGraphEventRecordNodeSetEvent", "cuGraphEventWaitNodeSetEvent"},
                    [](Call&, auto&) {
                      const Lock lock(Recorder::get().mutex());
                      state<UneditedCaptures>(lock).clear();
                    });
  // Each of these begins with the executable graph, which cannot be read back.
  decoders.on<cuGraphExecDestroy_params>(
      {"cuGraphExecKernelNodeSetParams", "cuGraphExecKernelNodeSetParams_v2", "cuGraphExecMemcpyNodeSetParams",
       "cuGraphExecMemsetNodeSetParams", "cuGraphExecChildGraphNodeSetParams", "cuGraphExecNodeSetParams",
       "cuGraphExecEventRecordNodeSetEvent", "cuGraphExecEventWaitNodeSetEvent", "cuGraphNodeSetEnabled"},
      [](Call& c, auto& p) {
        Event& event = c.add(Op::GraphInstantiate);
        event.graph = graph_id(p.hGraphExec), event.value = kNone;
      });
  ON(cuGraphDestroy, [](Call&, auto& p) { forget(p.hGraph); });
}

}  // namespace

void add_graph_decoders(Decoders& decoders) {
  decoders.on<cuStreamBeginCapture_v2_params>({"cuStreamBeginCapture", "cuStreamBeginCapture_v2"},
                                              [](Call& c, auto& p) { c.on_stream(Op::CaptureBegin, p.hStream); });
  ON(cuStreamBeginCaptureToGraph, [](Call& c, auto& p) {
    c.on_stream(Op::CaptureBegin, p.hStream);
    const Lock lock(Recorder::get().mutex());
    state<UneditedCaptures>(lock)[p.hGraph] = kNone;  // it may hold more than this capture
  });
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
      instantiate, [](Call& c, auto& p) { take_work(c, new_graph_id(*p.phGraphExec), p.hGraph); });
  decoders.on<cuGraphExecUpdate_v2_params>({"cuGraphExecUpdate", "cuGraphExecUpdate_v2"}, instantiate,
                                           [](Call& c, auto& p) { take_work(c, graph_id(p.hGraphExec), p.hGraph); });
  decoders.on<cuGraphLaunch_params>(
      {"cuGraphLaunch"}, [](Call& c, auto& p) { c.on_stream(Op::GraphLaunch, p.hStream).graph = graph_id(p.hGraph); });
  ON(cuGraphExecDestroy, [](Call& c, auto& p) { c.add(Op::GraphDestroy).graph = graph_id(p.hGraphExec); });
  add_edits(decoders);
}

}  // namespace allotrace
