// One watched launch, of a kernel or of a graph, from its plan to its records.
#pragma once

#include "device/layout.hpp"
#include "live_blocks.hpp"
#include "modules.hpp"

namespace allotrace::kernels {

constexpr uint64_t kScratchBytes = 16 << 20;

// A kernel with its arguments.
struct Node {
  std::shared_ptr<Kernel> kernel;
  std::vector<Block> given;
  std::vector<uint64_t> words;  // that look like pointers
  int64_t time = 0;             // of its event
  CUgraphNode handle = nullptr;
  uint64_t threads = 0;
  uint64_t grid_id = 0;  // in a graph
};

using Nodes = std::shared_ptr<const std::vector<Node>>;

// What is learned of a node as it is launched.
struct Launched {
  bool is_watched = false;
  uint32_t grid_x = 1, grid_y = 1, block_x = 1, block_y = 1;
  uint64_t pc = 0;  // of its function, where that has lines
  uint32_t first_part = 0;
};

// Where the pieces of a launch's memory lie, from the start of the plan.
struct Sizes {
  uint32_t watches = 1, parts = 0, bounds = 0, stray_slots = 0;
  uint64_t at_watches = 0, at_parts = 0, plan = 0;
  uint64_t on_host = 0, on_device = 0;  // the latter without the bitmaps
};

struct Watched {
  Nodes nodes;
  std::vector<Launched> launched;
  std::shared_ptr<History> history;
  Nanoseconds expected_cost = 0;
  int64_t time = 0;  // of the launch's event
  Epoch epoch = 0;
  Sizes sizes;
  char* host = nullptr;  // the plan, and then the answer
  uint64_t data = 0;     // what the patches are given
  Run run{};             // with the device's addresses

  const Answer& answer() const { return *reinterpret_cast<const Answer*>(host + sizes.plan); }
};

// plan.cpp
Sizes sizes_for(const std::vector<Node>& nodes, size_t bounds);
// Fills the plan at `watched.host`, which the device knows as `host_on_device`.
void write_plan(Watched& watched, const std::vector<uint64_t>& bounds, char* host_on_device, char* scratch,
                uint64_t* hints);

// footprints.cpp. Of a launch that has not finished, only the accesses outside every block are known.
void write_footprints(const Watched& watched, bool is_finished);

}  // namespace allotrace::kernels
