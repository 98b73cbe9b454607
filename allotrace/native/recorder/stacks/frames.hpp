// Reading the calling thread's stack.
#pragma once

#include <string>

#include "recorder/thread.hpp"

namespace allotrace {

constexpr size_t kMaxPythonFrames = 200, kMaxNativeFrames = 64;

struct PythonFrame {
  void* code;
  int offset;
  uint64_t identity;  // survives the reuse of a code object's address
};

struct SourceLine {
  std::string file, function;
  int line;
};

// Innermost first. The GIL is not needed: a thread's own frames cannot change while it is inside a call.
size_t python_frames(PythonFrame* frames);
SourceLine source_of(const PythonFrame& frame);
bool is_in_interpreter_loop(uintptr_t address);

struct PythonStack {
  uint64_t key = 0;  // equal keys mean equal frames
  bool has_frames = false;
  Callers callers;
};

// Reads far less memory than python_frames.
PythonStack python_stack(PythonPath& last);
// Makes python_stack quicker, from Python 3.12. It needs the GIL.
void watch_code_objects();
// The two code objects that `Callers` is about.
void look_for_callers(const void* method_code, const void* other_code);

// Valid until the next call on this thread. It is found soonest if calls with the same `occasion` have the same path.
// With none, the last two paths are the occasion.
const NativePath& native_path(Thread& thread, uint64_t occasion = 0);

// `hash` must be 0 or an earlier result: two plain pointers would cancel out.
inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 29;
}

enum class Native { IfNoPython, Always, Never };

// The id of the calling thread's stack. `native` is its native part, if that has been read already.
// It sets `thread.callers`.
int32_t capture_stack(Thread& thread, Native wanted, const NativePath* native = nullptr);

}  // namespace allotrace
