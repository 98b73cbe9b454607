// Runs hooks/facts/ inside the program without a hook in any of its libraries.
//
// An allocator calls us under its own lock and without the GIL, so no Python can run there. A pending call runs as soon
// as the interpreter has control again, while the frames that asked for the memory, or their traceback, still exist.
#include <Python.h>
#include <dlfcn.h>

#include "facts.hpp"
#include "recorder/stacks/frames.hpp"

#define PYTHON(name) static const auto name = reinterpret_cast<decltype(&::name)>(dlsym(RTLD_DEFAULT, #name))

namespace allotrace::facts {
namespace {

PYTHON(Py_AddPendingCall);
PYTHON(Py_DecRef);
PYTHON(Py_IncRef);
PYTHON(Py_IsInitialized);
PYTHON(PyErr_Clear);
PYTHON(PyErr_ExceptionMatches);
PYTHON(PyErr_Fetch);
PYTHON(PyErr_Restore);
PYTHON(PyErr_SetInterrupt);
PYTHON(PyExc_KeyboardInterrupt);
PYTHON(PyGILState_Ensure);
PYTHON(PyGILState_Release);
PYTHON(PyInterpreterState_Main);
PYTHON(PyObject_CallFunction);
PYTHON(PyThreadState_Get);
PYTHON(_Py_NoneStruct);

#if PY_VERSION_HEX >= 0x030B0000
PYTHON(PyThreadState_EnterTracing);
PYTHON(PyThreadState_LeaveTracing);
#else
void PyThreadState_EnterTracing(PyThreadState* state) { ++state->tracing, state->cframe->use_tracing = 0; }
void PyThreadState_LeaveTracing(PyThreadState* state) {
  state->cframe->use_tracing = !--state->tracing && (state->c_tracefunc || state->c_profilefunc);
}
#endif

// Unlike the public function, this lets any thread make the call: the main one may be asleep in a join.
const auto add_call_for_any_thread = PY_VERSION_HEX >= 0x030C0000
                                         ? reinterpret_cast<int (*)(PyInterpreterState*, int (*)(void*), void*, int)>(
                                               dlsym(RTLD_DEFAULT, "_PyEval_AddPendingCall"))
                                         : nullptr;

constexpr uint64_t kGarbageWorthAWalk = 1 << 20;

std::atomic<PyObject*> runner{nullptr};
PyObject* set_frame_evaluator = nullptr;  // TorchDynamo's, which would otherwise try to compile our functions
std::atomic<int> requested{0}, running{0};
std::atomic<int64_t> not_before[5];
std::atomic<uint64_t> collected_bytes{0};  // since the garbage was last walked
// The interpreter runs one collection at a time.
std::atomic<int32_t> collecting_thread{0};
int collected_generation = 0;

// Roles are sought again and again, so their pause is measured in the program's own work.
int64_t now(int task) { return clock_ns(task == kFindRoles ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_MONOTONIC_COARSE); }

bool is_due(Task task) { return now(task) >= not_before[__builtin_ctz(task)].load(std::memory_order_relaxed); }

// With the GIL. The program's debugger, profiler and pending exception see nothing of it. False after Ctrl-C.
bool run(int tasks, int generation) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyThreadState_EnterTracing(PyThreadState_Get());
  PyObject* const evaluator =
      set_frame_evaluator ? PyObject_CallFunction(set_frame_evaluator, "(O)", _Py_NoneStruct) : nullptr;
  PyErr_Clear();
  PyObject* const result = PyObject_CallFunction(runner, "ii", tasks, generation);
  const bool was_interrupted = !result && PyErr_ExceptionMatches(*PyExc_KeyboardInterrupt);
  PyErr_Clear();
  if (evaluator) Py_DecRef(PyObject_CallFunction(set_frame_evaluator, "(O)", evaluator));
  Py_DecRef(evaluator);
  Py_DecRef(result);
  PyThreadState_LeaveTracing(PyThreadState_Get());
  PyErr_Restore(type, value, traceback);
  return !was_interrupted;
}

int run_requested(void*) {
  const int tasks = requested.exchange(0);
  running |= tasks;
  if (tasks && Recorder::get().is_on() && !run(tasks, -1)) PyErr_SetInterrupt();
  running &= ~tasks;
  return 0;
}

ALLOTRACE_COLD void note_collected(const Event& event) {
  CollectedRecord record;
  record.generation = collected_generation;
  add("collected", record, {}, event.time);
  collected_bytes += event.size;
}

}  // namespace

void request(Task task) {
  if (!runner || !is_due(task) || !Py_IsInitialized() || requested.fetch_or(task)) return;
  const int failed = add_call_for_any_thread
                         ? add_call_for_any_thread(PyInterpreterState_Main(), run_requested, nullptr, 0)
                         : Py_AddPendingCall(run_requested, nullptr);
  if (failed) requested = 0;
}

bool is_running(Task task) { return running & task; }

// The recording stops before the interpreter does.
void run_requested_here() {
  if (!requested || !Recorder::get().is_on() || !Py_IsInitialized()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  run_requested(nullptr);
  PyGILState_Release(state);
}

void allocated(const Event& event, const TensorFacts& tensor) {
  if (runner.load(std::memory_order_relaxed)) listen_if_capped(Recorder::get().epoch());
  if (!tensor.is_module_named()) request(kNameModules);
  if (event.result) request(kWalkAfterFailure);
}

void freed(const Event& event) {
  if (event.thread == collecting_thread.load(std::memory_order_relaxed)) note_collected(event);
}

ALLOTRACE_EXPORT void allotrace_set_task_runner(PyObject* function) {
  Py_IncRef(function);
  runner = function;
  watch_code_objects();
}

ALLOTRACE_EXPORT void allotrace_set_frame_evaluator(PyObject* setter) {
  Py_IncRef(setter);
  set_frame_evaluator = setter;
}

ALLOTRACE_EXPORT void allotrace_delay_task(int task, int64_t nanoseconds) {
  not_before[__builtin_ctz(task)] = now(task) + nanoseconds;
}

// An entry of gc.callbacks. It is native, so that a collection runs no Python of ours until one has freed a block.
ALLOTRACE_EXPORT void allotrace_on_collection(PyObject* phase, PyObject* info) {
  PYTHON(PyDict_GetItemString);
  PYTHON(PyLong_AsLong);
  PYTHON(PyUnicode_CompareWithASCIIString);
  collecting_thread = 0;
  if (!Recorder::get().is_on() || PyUnicode_CompareWithASCIIString(phase, "start")) return;
  PyObject* const number = PyDict_GetItemString(info, "generation");
  const int generation = number ? PyLong_AsLong(number) : 0;
  if (runner && collected_bytes >= kGarbageWorthAWalk && is_due(kWalkGarbage) && !run(kWalkGarbage, generation)) {
    PyErr_SetInterrupt();
  }
  collected_generation = generation;
  hook([](Thread& thread) { collecting_thread = thread.id; });
}

ALLOTRACE_EXPORT void allotrace_garbage_was_found() { collected_bytes = 0; }

}  // namespace allotrace::facts
