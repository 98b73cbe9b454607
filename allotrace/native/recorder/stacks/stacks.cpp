// Gives each distinct stack an id, and writes its frames to the journal once.
#include <limits.h>
#include <stdlib.h>

#include <utility>

#include "frames.hpp"
#include "recorder/os/modules.hpp"

namespace allotrace {
namespace {

constexpr size_t kMaxRecent = 1 << 13;

// From the hash of a stack, or of its outer part, to the id of its innermost frame.
struct Stacks {
  Generation generation = 0;
  std::unordered_map<uint64_t, int32_t> ids;
};

std::unordered_map<uint64_t, int32_t>& current_ids(const Lock& lock) {
  Stacks& stacks = state<Stacks>(lock);
  const Generation generation = Recorder::get().generation();
  if (std::exchange(stacks.generation, generation) != generation) stacks.ids.clear();
  return stacks.ids;
}

std::optional<int32_t> known(uint64_t hash) {
  const Lock lock(Recorder::get().mutex());
  const auto& ids = current_ids(lock);
  const auto found = ids.find(hash);
  return found == ids.end() ? std::nullopt : std::optional(found->second);
}

struct Described {
  std::string file, function;
  int64_t line = 0;
  bool is_native = false, is_wanted = true;
};

Described describe(uintptr_t address) {
  const std::optional<Module> module = module_at(address);
  if (!module) return {"<generated code>", "", 0, true};
  const std::string name = module->file_name();
  // These lie between every call and us, and say nothing about the program.
  const bool is_wanted = name.rfind("liballotrace_recorder", 0) && name.rfind("libcupti.", 0) &&
                         name.rfind("libsanitizer-public.", 0) && name.rfind("libcuda.", 0);
  char path[PATH_MAX];
  const bool is_relative = is_wanted && module->path[0] != '/';
  const bool resolved = is_relative && realpath(module->path.empty() ? "/proc/self/exe" : module->path.c_str(), path);
  return {resolved ? path : module->path, "", static_cast<int64_t>(address - module->base), true, is_wanted};
}

Described describe(const PythonFrame& frame) {
  SourceLine source = source_of(frame);
  return {std::move(source.file), std::move(source.function), source.line};
}

int32_t add(uint64_t hash, int32_t parent, const Described& frame, Epoch epoch, Generation generation) {
  Recorder& recorder = Recorder::get();
  const Lock lock(recorder.mutex());
  if (epoch != recorder.epoch()) return kNone;
  if (const auto found = current_ids(lock).find(hash); found != current_ids(lock).end()) return found->second;
  int32_t id = parent;
  if (frame.is_wanted) {
    const int32_t file = recorder.id_of(frame.file, lock), function = recorder.id_of(frame.function, lock);
    id = recorder.new_id(1, lock);
    recorder.write_record(FrameSlot{SlotType::Frame, frame.is_native, id, parent, file, function, frame.line}, lock);
  }
  // If the generation has ended meanwhile, `parent` must not be handed out again.
  if (generation == recorder.generation()) current_ids(lock).emplace(hash, id);
  return id;
}

ALLOTRACE_COLD int32_t intern(const NativePath* native, Epoch epoch, Generation generation) {
  PythonFrame python[kMaxPythonFrames];
  const size_t python_count = python_frames(python);
  // Outermost first, so that stacks share the frames they have in common.
  const size_t count = python_count + (native ? native->count : 0);
  uint64_t hashes[kMaxPythonFrames + kMaxNativeFrames], hash = 0;
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = hash = mix(hash, i < python_count ? python[python_count - 1 - i].identity : (*native)[count - 1 - i]);
  }
  size_t have = count;
  std::optional<int32_t> id;
  while (have && !(id = known(hashes[have - 1]))) --have;
  int32_t stack = id.value_or(kNone);
  for (size_t i = have; i < count; ++i) {
    const Described frame =
        i < python_count ? describe(python[python_count - 1 - i]) : describe((*native)[count - 1 - i]);
    stack = add(hashes[i], stack, frame, epoch, generation);
  }
  return stack;
}

ALLOTRACE_COLD int32_t remember(Thread& thread, uint64_t key, const NativePath* native, Generation generation) {
  if (thread.recent_stacks.size() == kMaxRecent) thread.recent_stacks.clear();
  return thread.recent_stacks.put(key, intern(native, thread.epoch, generation));
}

}  // namespace

ALLOTRACE_HOT int32_t capture_stack(Thread& thread, Native wanted, const NativePath* native) {
  const PythonStack python = python_stack(thread.python_path);
  thread.callers = python.callers;
  const bool with_native = wanted == Native::Always || (wanted == Native::IfNoPython && !python.has_frames);
  native = !with_native ? nullptr : native ? native : &native_path(thread, python.key);

  const Generation generation = Recorder::get().generation();
  const uint64_t key = mix(mix(mix(0, generation), python.key), native ? native->hash : 0);
  const int32_t* const id = thread.recent_stacks.find(key);
  return id ? *id : remember(thread, key, native, generation);
}

}  // namespace allotrace
