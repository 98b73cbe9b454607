#include "kernels.hpp"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "queue.hpp"
#include "recorder/cuda/cupti.hpp"

namespace allotrace::kernels {
namespace {

constexpr Nanoseconds kFinishTime = 5 * kSecond;

std::atomic<bool> enabled{false};

std::string& asked_library() {
  static auto* const library = new std::string;
  return *library;
}

struct Executable {
  Nodes nodes;
  std::shared_ptr<History> history;
};

struct Graphs {
  std::unordered_map<CUgraph, std::vector<Node>> captured;
  std::unordered_map<int32_t, Executable> executables;
  std::set<int32_t> capturing;  // the streams on which captures began
};

// What this thread's open call launches.
struct Open {
  struct Noted {
    size_t event;
    CUfunction function;
    CUgraphNode node;
  };
  std::vector<Noted> noted;
  CUgraph instantiated = nullptr;
  CUgraphExec executable = nullptr;
  bool is_under_way = false, is_in_driver = false;
  Queue* queue = nullptr;
  Queue::Entry* entry = nullptr;
  std::unordered_map<CUgraphNode, uint64_t>* grid_ids = nullptr;  // during our upload of a graph
};
thread_local Open open;

bool is_sticky(int result) { return std::count(std::begin(kStickyResults), std::end(kStickyResults), result); }

std::vector<Node> noted_nodes(Thread& thread, const OpenCall& call) {
  std::vector<Node> nodes;
  for (const Open::Noted& noted : open.noted) {
    const Event& event = call.events[noted.event];
    // A kernel whose arguments are not known would seem to stray everywhere.
    if (!noted.function || event.flags & flag::Truncated) continue;
    Node node{
        kernel_of(thread, noted.function, event.flags & flag::Vendor), {}, {}, event.time, noted.node, event.size};
    if (!node.kernel) continue;
    for (const PointerWord& pointer : event.pointers) node.words.push_back(pointer.address);
    node.given = state<LiveBlocks>(Lock(Recorder::get().mutex())).given(event.pointers);
    nodes.push_back(std::move(node));
  }
  return nodes;
}

uint64_t shape_of(const Node& node) {
  uint64_t shape = node.threads;
  for (const Block& block : node.given)
    shape += (block.end - block.start) * (block.end - block.start + 0x9E3779B97F4A7C15);
  return shape;
}

// Patches the modules and queues the work before the launch, or takes the patches off so that it runs at full speed.
void watch_or_not(Thread& thread, const Event& launch, const Executable& work, uint64_t shape) {
  std::set<Module*> modules;
  for (const Node& node : *work.nodes) modules.insert(node.kernel->module.get());
  const auto is_patched = [](const Module* module) { return module->is_patched.load(); };
  const bool is_wanted = should_watch(*work.history, shape, std::all_of(modules.begin(), modules.end(), is_patched));
  for (Module* module : modules) {
    if (module->context == thread.context) set_patched(*module, has_budget() ? is_wanted : module->is_chosen.load());
  }
  if (is_wanted) open.queue = Queue::current();
  begin_launch(), open.is_under_way = true;
  if (!open.queue || std::none_of(modules.begin(), modules.end(), is_patched)) return;
  Watched watched;
  watched.nodes = work.nodes, watched.history = work.history, watched.time = launch.time, watched.epoch = thread.epoch;
  if (!(open.entry = open.queue->begin(std::move(watched), launch))) return;
  open.entry->watched.expected_cost = count_watched(*work.history, shape);
  open.is_in_driver = true;
}

void before_launch(Thread& thread, const OpenCall& call) {
  const auto nodes = std::make_shared<const std::vector<Node>>(noted_nodes(thread, call));
  if (nodes->empty()) return;
  const std::shared_ptr<Kernel>& kernel = nodes->front().kernel;
  watch_or_not(thread, call.events[open.noted[0].event], {nodes, {kernel, &kernel->history}}, shape_of(nodes->front()));
}

void before_graph_launch(Thread& thread, const Event& launch) {
  Executable work;
  {
    const Lock lock(Recorder::get().mutex());
    const auto& executables = state<Graphs>(lock).executables;
    if (const auto found = executables.find(launch.graph); found != executables.end()) work = found->second;
  }
  if (work.nodes) watch_or_not(thread, launch, work, 0);
}

void keep_unpatched_modules_so(const std::vector<Node>& nodes) {
  for (const Node& node : nodes) {
    if (!node.kernel->module->is_patched) node.kernel->module->stays_unpatched = true;
  }
}

// A captured kernel becomes the node on which the stream's next work depends.
void after_captured_launch(Thread& thread, const OpenCall& call) {
  const auto stream = static_cast<CUstream>(call.events[open.noted[0].event].stream_handle);
  CUstreamCaptureStatus status;
  CUgraph graph;
  const CUgraphNode* last;
  const CUgraphEdgeData* edges;
  size_t count = 0;
  if (driver().cuStreamGetCaptureInfo_v3(stream, &status, nullptr, &graph, &last, &edges, &count) || count != 1) return;
  open.noted[0].node = *last;
  std::vector<Node> nodes = noted_nodes(thread, call);
  keep_unpatched_modules_so(nodes);
  const Lock lock(Recorder::get().mutex());
  if (!nodes.empty()) state<Graphs>(lock).captured[graph].push_back(std::move(nodes[0]));
}

// The patches tell a graph's kernels apart by their grids' ids. An upload shows those before the first launch, and
// while the nodes still have the handles that we know.
std::unordered_map<CUgraphNode, uint64_t> grid_ids_of(CUgraphExec executable) {
  std::unordered_map<CUgraphNode, uint64_t> ids;
  const RelaxedCapture relaxed;
  if (const Queue* queue = executable ? Queue::current() : nullptr) {
    open.grid_ids = &ids;
    driver().cuGraphUpload(executable, queue->own_stream());
    open.grid_ids = nullptr;
  }
  return ids;
}

// An executable graph that is edited or updated is watched no longer, as its nodes' arguments are no longer known.
void after_instantiate(Thread& thread, const OpenCall& call) {
  std::vector<Node> nodes = noted_nodes(thread, call);
  auto ids = grid_ids_of(open.executable);
  const Lock lock(Recorder::get().mutex());
  Graphs& graphs = state<Graphs>(lock);
  graphs.executables.erase(call.events[0].graph);
  if (ids.empty()) return;
  const std::vector<Node>& captured = graphs.captured[open.instantiated];
  if (call.count == 1) nodes = captured;
  // A captured node's blocks may have been freed since, into the graph's pool.
  std::unordered_map<CUgraphNode, const Node*> earlier;
  for (const Node& node : captured) earlier[node.handle] = &node;
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), [&](const Node& node) { return !ids.count(node.handle); }),
              nodes.end());
  const auto history = std::make_shared<History>();
  for (Node& node : nodes) {
    if (const Node* was = earlier[node.handle]; was && was->words == node.words) node = *was;
    node.grid_id = ids[node.handle];
    history->is_own |= node.kernel->history.is_own, history->is_chosen |= node.kernel->history.is_chosen;
  }
  std::sort(nodes.begin(), nodes.end(), [](const Node& a, const Node& b) { return a.grid_id < b.grid_id; });
  keep_unpatched_modules_so(nodes);
  if (!nodes.empty())
    graphs.executables[call.events[0].graph] = {std::make_shared<const std::vector<Node>>(std::move(nodes)), history};
}

void on_capture(const Event& event, bool has_begun) {
  const Lock lock(Recorder::get().mutex());
  std::set<int32_t>& capturing = state<Graphs>(lock).capturing;
  if (has_begun) return void(capturing.insert(event.stream));
  if (capturing.erase(event.stream)) end_capture();
}

void find_functions(Watched& watched) {
  for (size_t i = 0; i < watched.launched.size(); ++i) {
    const Kernel& kernel = *(*watched.nodes)[i].kernel;
    if (uint64_t size; watched.launched[i].is_watched && !kernel.module->lines.is_empty()) {
      sanitizer().sanitizerGetFunctionPcAndSize(kernel.module->handle, kernel.name.c_str(), &watched.launched[i].pc,
                                                &size);
    }
  }
}

}  // namespace

const void* data_for(const Sanitizer_LaunchData& launch, CUgraphNode node) {
  if (open.grid_ids) (*open.grid_ids)[node] = launch.gridId;
  if (!open.is_in_driver) return nullptr;
  Watched& watched = open.entry->watched;
  const std::vector<Node>& nodes = *watched.nodes;
  const auto found = std::partition_point(nodes.begin(), nodes.end(),
                                          [&](const Node& each) { return node && each.grid_id < launch.gridId; });
  if (found != nodes.end() && (!node || found->grid_id == launch.gridId)) {
    Launched& launched = watched.launched[found - nodes.begin()];
    const Module& module = *found->kernel->module;
    launched = {module.is_patched && module.handle == launch.module,
                launch.gridDim_x,
                launch.gridDim_y,
                launch.blockDim_x,
                launch.blockDim_y,
                0,
                launched.first_part};
  }
  // One pointer serves a whole branch of a graph, so a node that is not watched gets it too.
  return reinterpret_cast<const void*>(watched.data);
}

void ask_for(const std::string& library) { asked_library() = library; }

bool can_subscribe() {
  CUcontext context;
  return has_sanitizer() || !find_driver() || driver().cuCtxGetCurrent(&context) == CUDA_ERROR_NOT_INITIALIZED;
}

bool subscribe() {
  const std::string library = std::exchange(asked_library(), "");
  if (!library.empty() && !has_sanitizer()) {
    const std::string why =
        load_cupti() ? subscribe_to_sanitizer(library) : "CUPTI, which names CUDA's calls, is missing";
    if (!why.empty()) Recorder::get().notice("kernels are not watched: " + why + ".");
  }
  if (!has_sanitizer()) return false;
  if (!library.empty()) {
    const char* choice = std::getenv("ALLOTRACE_KERNELS");
    start_budget(choice ? choice : "");
    Recorder::get().note("kernels", "1");
    set_patching_on_load(enabled = true);
  }
  if (!is_subscribed()) listen_to_calls();
  return true;
}

bool is_enabled() { return enabled.load(std::memory_order_relaxed); }

void note_kernel(size_t event, CUfunction function, CUgraphNode node) {
  if (is_enabled()) open.noted.push_back({event, function, node});
}

void note_instantiated(CUgraphExec executable, CUgraph graph) {
  open.executable = executable, open.instantiated = graph;
}

void note_destroyed(CUgraph graph) { state<Graphs>(Lock(Recorder::get().mutex())).captured.erase(graph); }

void before_call(Thread& thread, OpenCall& call) {
  const Event& first = call.events[0];
  if (first.op == Op::Free) return on_pool_event(first);
  if (first.op != Op::CaptureBegin && first.op != Op::GraphLaunch && open.noted.empty()) return;
  const RelaxedCapture relaxed;
  if (first.op == Op::CaptureBegin) {
    patch_before_capture(CUcontext(thread.context));
    begin_capture(), open.is_under_way = true;
  } else if (is_outside_capture(static_cast<CUstream>(first.stream_handle))) {
    first.op == Op::GraphLaunch ? before_graph_launch(thread, first) : before_launch(thread, call);
    open.noted.clear();
  }
}

void after_call(Thread& thread, OpenCall& call, int result) {
  const Event& first = call.events[0];
  open.is_in_driver = false;
  if (open.entry) {
    const RelaxedCapture relaxed;
    find_functions(open.entry->watched);
    open.queue->end(*open.entry, !result || is_sticky(result));
  }
  if (first.op == Op::CaptureBegin && !result) {
    on_capture(first, true);
  } else if (open.is_under_way) {
    first.op == Op::CaptureBegin ? end_capture() : end_launch();
  }
  if (first.op == Op::CaptureEnd && is_outside_capture(static_cast<CUstream>(first.stream_handle)))
    on_capture(first, false);
  if (!result && first.op == Op::Alloc) on_pool_event(first);
  if (!result && first.op == Op::GraphDestroy)
    state<Graphs>(Lock(Recorder::get().mutex())).executables.erase(first.graph);
  if (!result && first.op == Op::GraphInstantiate) {
    after_instantiate(thread, call);
  } else if (!result && !open.noted.empty()) {
    after_captured_launch(thread, call);
  }
  open = {};
  Queue::collect_all();
  if (is_sticky(result)) Queue::give_up_all();
}

void on_pool_event(const Event& event) { state<LiveBlocks>(Lock(Recorder::get().mutex())).on_event(event); }

void finish() {
  if (!is_enabled()) return;
  hook([](Thread&) {
    for (const Nanoseconds deadline = now() + kFinishTime; Queue::collect_all() && now() < deadline;) usleep(200);
    Queue::give_up_all();
  });
  enabled = false;
}

}  // namespace allotrace::kernels
