// The parts of deep recording, a file each. deep.cpp calls them.
#pragma once

#include <utility>

#include "blocks.hpp"
#include "device.hpp"

namespace allotrace::deep {

// poison.cpp
void poison(Thread& thread, const Event& allocation, const Block& block);
// Makes a stream wait for the poison of the block at `address`, if that is on its way on another stream.
void wait_for_poison(const Event& use, uint64_t address);
void look_for_poison(Thread& thread, const Event& copy);

// write_sampling.cpp
struct OpenWatch {
  Device* device = nullptr;
  Device::Slot slot;
  Watch watch{};
  CUstream stream = nullptr;
};
void begin_watch(Thread& thread, const OpenCall& call, OpenWatch& open);
void end_watch(Thread& thread, const Event& work, OpenWatch& open, bool succeeded);

// page_guards.cpp
void guard(const Event& copy);
// The host is about to wait for the device, so no stream is held any longer than its copy takes.
void end_holds();
void release_guards(uint64_t start = 0, uint64_t end = UINT64_MAX);
bool is_guarded(uint64_t start, uint64_t end);

// nested_pointers.cpp
void follow_structures(Thread& thread, const Event& launch);

// host_frees.cpp
void watch_host_frees(const Block& block);

// um_counters.cpp
void note_managed_memory();
void collect_counters(Thread& thread, bool flush);

}  // namespace allotrace::deep
