// Python's frames, read from the interpreter's own structures. This library is also loaded into programs that have no
// Python, so it finds the few functions it needs at run time.
#define Py_BUILD_CORE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "first_where.hpp"
#include "frames.hpp"
#include "recorder/os/modules.hpp"

namespace allotrace {
namespace {

template <class Type>
Type* find(const char* name) {
  return reinterpret_cast<Type*>(dlsym(RTLD_DEFAULT, name));
}

struct Interpreter {
  decltype(&Py_IsInitialized) is_running = find<decltype(Py_IsInitialized)>("Py_IsInitialized");
  decltype(&PyGILState_GetThisThreadState) thread_state =
      find<decltype(PyGILState_GetThisThreadState)>("PyGILState_GetThisThreadState");
  decltype(&PyCode_Addr2Line) line_at = find<decltype(PyCode_Addr2Line)>("PyCode_Addr2Line");
  bool is_ours = false;  // the version whose headers we were built with
  Span loop;

  Interpreter() {
    constexpr char kOurs[] = Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION) ".";
    const auto version = find<decltype(Py_GetVersion)>("Py_GetVersion");
    is_ours = version && !std::strncmp(version(), kOurs, sizeof kOurs - 1) && is_running && thread_state && line_at;
    Dl_info info;
    void *symbol = nullptr, *start = dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault");
    if (is_ours && start && dladdr1(start, &info, &symbol, RTLD_DL_SYMENT) && symbol) {
      loop.start = reinterpret_cast<uintptr_t>(start);
      loop.end = loop.start + static_cast<ElfW(Sym)*>(symbol)->st_size;
    }
  }
};

// Built when we are loaded: doing it inside a hook would take the loader's lock under CUDA's.
const Interpreter interpreter;

#if PY_VERSION_HEX >= 0x030B0000

using Frame = _PyInterpreterFrame;

Frame* frame_of(PyFrameObject* object) { return object->f_frame; }
Frame* caller_of(Frame* frame) { return frame->previous; }
int instruction_of(Frame* frame) { return _PyFrame_IsIncomplete(frame) ? -1 : _PyInterpreterFrame_LASTI(frame); }
PyObject* name_of(PyCodeObject* code) { return code->co_qualname; }

Frame* innermost(PyThreadState* state) {
#if PY_VERSION_HEX >= 0x030D0000
  return state->current_frame;
#else
  return state->cframe ? state->cframe->current_frame : nullptr;
#endif
}

// Null for the frames that the interpreter pushes for its own use.
PyCodeObject* code_of(Frame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->owner >= FRAME_OWNED_BY_INTERPRETER ? nullptr : _PyFrame_GetCode(frame);
#elif PY_VERSION_HEX >= 0x030D0000
  return frame->owner == FRAME_OWNED_BY_CSTACK ? nullptr : _PyFrame_GetCode(frame);
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->owner == FRAME_OWNED_BY_CSTACK ? nullptr : frame->f_code;
#else
  return frame->f_code;
#endif
}

// Borrowed, and null if it is unbound.
PyObject* local_of(Frame* frame, int index) {
#if PY_VERSION_HEX >= 0x030E0000
  const _PyStackRef value = frame->localsplus[index];
  return PyStackRef_IsNull(value) || PyStackRef_IsTaggedInt(value) ? nullptr : PyStackRef_AsPyObjectBorrow(value);
#else
  return frame->localsplus[index];
#endif
}

// frame.clear() leaves stale pointers above the top of the stack.
bool has_local(Frame* frame, const PyCodeObject* code, int index) {
#if PY_VERSION_HEX >= 0x030E0000
  return index < code->co_nlocalsplus && (!frame->stackpointer || frame->localsplus + index < frame->stackpointer);
#else
  return index < code->co_nlocalsplus && (frame->stacktop < 0 || index < frame->stacktop);
#endif
}

#else  // Python 3.10, where every frame is an object and a function's code lacks the name of its class

using Frame = PyFrameObject;

Frame* frame_of(PyFrameObject* object) { return object; }
Frame* caller_of(Frame* frame) { return frame->f_back; }
int instruction_of(Frame* frame) { return frame->f_lasti; }
PyObject* name_of(PyCodeObject* code) { return code->co_name; }
Frame* innermost(PyThreadState* state) { return state->frame; }
PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
PyObject* local_of(Frame* frame, int index) { return frame->f_localsplus[index]; }
bool has_local(Frame* frame, const PyCodeObject*, int index) {
  return frame->f_localsplus + index < frame->f_valuestack;
}

#endif

constexpr size_t kMostUnstarted = 2;  // a function that has not begun, and the frame by which C called it

std::atomic<const void*> method_code{nullptr}, other_code{nullptr};

// While no code object of this interpreter dies, the address of an instruction says which it is.
std::atomic<const PyInterpreterState*> watched{nullptr};
std::atomic<uint64_t> changes{0};  // each such death, and each choice of the two code objects above

PyThreadState* thread_state() {
  return interpreter.is_ours && interpreter.is_running() ? interpreter.thread_state() : nullptr;
}

uint64_t word(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

uint64_t identity_of(const PyCodeObject* code, int offset) {
  const uint64_t origin = word(code->co_filename) * 31 + word(code->co_name) * 7 + word(code->co_linetable);
  return mix(mix(0, word(code) + (uint64_t(offset) << 47)), origin + code->co_firstlineno);
}

uint64_t identity_of(Frame* frame) {
  const PyCodeObject* code = code_of(frame);
  return code ? identity_of(code, instruction_of(frame)) : 0;
}

// The code object, or for one of the interpreter's own frames something that is no function's.
const void* executed_by(Frame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return code_of(frame);
#elif PY_VERSION_HEX >= 0x030D0000
  return frame->f_executable;
#else
  return frame->f_code;
#endif
}

const void* instruction_address([[maybe_unused]] Frame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return frame->instr_ptr;
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->prev_instr;
#else
  return nullptr;  // never watched
#endif
}

Frame* frame_of(const PythonPath::Link& link) { return static_cast<Frame*>(link.frame); }

template <bool kIsWatched>
uint64_t mark_of(Frame* frame) {
  return kIsWatched ? word(instruction_address(frame)) : identity_of(frame);
}

// From a live frame's link outwards, the first whose frame has moved on or has another caller. No load waits for
// another here, as each would in a walk from frame to caller. The outermost frame always stops it.
template <bool kIsWatched>
const PythonPath::Link* first_changed(const PythonPath::Link* link) {
  return first_where<-1>(link, [](const PythonPath::Link* each) {
    Frame* const frame = frame_of(*each);
    Frame* caller = frame_of(each[-1]);
    asm("" : "+r"(caller));  // or the compiler would take the next frame from this one, since the two are equal
    return caller_of(frame) != caller || mark_of<kIsWatched>(frame) != each->instruction;
  });
}

// Leaves in `path.depth` the frames that still have the callers they had, and the rest in `path.new_frames`. Returns
// how many of the former have not moved on.
template <bool kIsWatched>
size_t compare(PythonPath& path, Frame* frame) {
  const PythonPath::Link* const links = path.links.data();
  path.new_frames.clear();
  for (; frame; frame = caller_of(frame)) {
    const size_t depth = path.depth_of(frame);
    if (depth && depth <= path.depth && links[depth].frame == frame) {
      const PythonPath::Link *link = links + depth, *unmoved = link;
      for (;; unmoved = --link) {
        link = first_changed<kIsWatched>(link);
        if (caller_of(frame_of(*link)) != link[-1].frame) break;
      }
      if (link == links + 1 && !caller_of(frame_of(*link))) {
        return path.depth = depth, mark_of<kIsWatched>(frame_of(*link)) == link->instruction ? unmoved - links : 0;
      }
      for (const auto* inner = links + depth; inner != link; --inner) path.new_frames.push_back(inner->frame);
      frame = frame_of(*link);
    }
    path.new_frames.push_back(frame);
  }
  return path.depth = 0;
}

template <bool kIsWatched>
ALLOTRACE_HOT void update(PythonPath& path, Frame* innermost, const void* method, const void* other) {
  const size_t unmoved = compare<kIsWatched>(path, innermost), kept = path.depth;
  const size_t depth = path.depth += path.new_frames.size();
  if (depth >= path.links.size()) path.make_room();
  PythonPath::Summary summary = path.summaries[unmoved];
  for (size_t at = unmoved + 1; at <= depth; ++at) {
    auto* const frame = static_cast<Frame*>(at <= kept ? path.links[at].frame : path.new_frames[depth - at]);
    const uint64_t instruction = mark_of<kIsWatched>(frame);
    const void* const code = executed_by(frame);
    summary = {mix(summary.key, instruction), code == method ? frame : summary.method_frame,
               bool(summary.has_other | (code == other))};
    path.links[at] = {frame, instruction};
    path.summaries[at] = summary;
    path.depth_of(frame) = at;
  }
}

ALLOTRACE_APART bool has_started_frame(Frame* frame) {
  while (frame && !(code_of(frame) && instruction_of(frame) >= 0)) frame = caller_of(frame);
  return frame;
}

// PyUnicode_AsUTF8 may allocate, which needs the GIL.
std::string utf8(PyObject* text) {
  std::string out;
  const int kind = PyUnicode_KIND(text);
  const void* data = PyUnicode_DATA(text);
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    const Py_UCS4 c = PyUnicode_READ(kind, data, i);
    const int more = c < 0x80 ? 0 : c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
    out += static_cast<char>(more ? 0xFF80 >> more | c >> 6 * more : c);
    for (int byte = more - 1; byte >= 0; --byte) out += static_cast<char>(0x80 | (c >> 6 * byte & 0x3F));
  }
  return out;
}

}  // namespace

size_t python_frames(PythonFrame* frames) {
  PyThreadState* const state = thread_state();
  size_t count = 0;
  for (Frame* frame = state ? innermost(state) : nullptr; frame && count < kMaxPythonFrames; frame = caller_of(frame)) {
    PyCodeObject* code = code_of(frame);
    const int offset = code ? instruction_of(frame) * int(sizeof(_Py_CODEUNIT)) : -1;
    if (offset >= 0) frames[count++] = {code, offset, identity_of(code, offset)};
  }
  return count;
}

// Most frames are as they were at the last event, so only the others are hashed again.
PythonStack python_stack(PythonPath& path) {
  PyThreadState* const state = thread_state();
  Frame* const first = state ? innermost(state) : nullptr;
  if (!first) return {};
  const uint64_t seed = mix(0, changes.load(std::memory_order_acquire));
  const void* const method = method_code.load(std::memory_order_relaxed);
  const void* const other = other_code.load(std::memory_order_relaxed);
  if (std::exchange(path.summaries[0].key, seed) != seed) path.depth = 0;
  state->interp == watched.load(std::memory_order_relaxed) ? update<true>(path, first, method, other)
                                                           : update<false>(path, first, method, other);
  const PythonPath::Summary& all = path.summaries[path.depth];
  PythonStack stack{all.key, path.depth > kMostUnstarted, {nullptr, all.has_other && other}};
  if (all.method_frame && method) stack.callers.self = local_of(static_cast<Frame*>(all.method_frame), 0);
  stack.has_frames = stack.has_frames || has_started_frame(first);
  return stack;
}

// With the GIL. Code objects lie on many pages, and reading each frame's is most of the cost of a stack.
void watch_code_objects() {
#if PY_VERSION_HEX >= 0x030C0000
  if (watched || !thread_state()) return;
  const auto count = [](PyCodeEvent event, PyCodeObject*) { return changes += event == PY_CODE_EVENT_DESTROY, 0; };
  if (find<decltype(PyCode_AddWatcher)>("PyCode_AddWatcher")(count) >= 0) {
    watched = thread_state()->interp;
  } else {
    find<decltype(PyErr_Clear)>("PyErr_Clear")();  // other tools have taken every place
  }
#endif
}

void look_for_callers(const void* method, const void* other) { method_code = method, other_code = other, ++changes; }

// With the GIL. Before Python 3.13, f_locals leaves a copy of the variables in the frame, which keeps them alive.
// Returns a new reference to the variable, or to `unbound`.
ALLOTRACE_EXPORT PyObject* allotrace_frame_local(PyFrameObject* object, int index, PyObject* unbound) {
  static const auto hold = find<decltype(Py_IncRef)>("Py_IncRef");
  Frame* const frame = frame_of(object);
  const PyCodeObject* code = interpreter.is_ours ? code_of(frame) : nullptr;
  PyObject* const value = code && has_local(frame, code, index) ? local_of(frame, index) : nullptr;
  hold(value ? value : unbound);
  return value ? value : unbound;
}

SourceLine source_of(const PythonFrame& frame) {
  auto* code = static_cast<PyCodeObject*>(frame.code);
  return {utf8(code->co_filename), utf8(name_of(code)), std::max(0, interpreter.line_at(code, frame.offset))};
}

bool is_in_interpreter_loop(uintptr_t address) { return interpreter.loop.holds(address); }

}  // namespace allotrace
