// The program's modules and kernels, and the patching of them. Patches apply to a whole module, and slow it down even
// in a launch that is not watched.
#pragma once

#include <memory>

#include "budget.hpp"
#include "line_table.hpp"
#include "recorder/cuda/driver.hpp"
#include "sanitizer.hpp"

namespace allotrace::kernels {

struct Module {
  CUmodule handle = nullptr;
  CUcontext context = nullptr;
  LineTable lines;
  std::atomic<bool> is_patched{false}, is_loaded{true};
  std::atomic<bool> stays_unpatched{false};  // patching failed, or a graph holds the unpatched code
  std::atomic<bool> is_chosen{false};        // the user asked for one of its kernels
};

struct Kernel {
  std::shared_ptr<Module> module;
  CUfunction function = nullptr;
  std::string name;
  History history;
};

// The kernel that a launch's handle stands for in the current context; null if its module is not known.
std::shared_ptr<Kernel> kernel_of(Thread& thread, CUfunction handle, bool is_vendors);

// Patches are changed only while the device is idle, and no launch or capture is under way. Returns whether the module
// is now as wanted.
bool set_patched(Module& module, bool wanted);
// A graph can be watched only if its kernels were patched when they were captured.
void patch_before_capture(CUcontext context);
void begin_launch();
void end_launch();
void begin_capture();
void end_capture();
// Under the Sanitizer API, unloading a module invalidates any capture, so it waits for other threads' captures to end.
void begin_unload();
void end_unload();
void set_patching_on_load(bool on);

// Loads one of ours, which is never patched.
CUresult load_own_module(CUmodule* module, const void* image);

void module_loaded(const Sanitizer_ResourceModuleData& data);
void module_unloading(CUmodule module);
void context_ending(CUcontext context);

}  // namespace allotrace::kernels
