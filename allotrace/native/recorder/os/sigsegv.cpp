#include "sigsegv.hpp"

#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <iterator>

#include "recorder/cuda/handles.hpp"
#include "recorder/stacks/frames.hpp"

namespace allotrace {
namespace {

constexpr size_t kStackWordsSearched = 48;

std::atomic<bool (*)(const Fault&)> handler{nullptr};
std::atomic<void (*)()> on_leaving{nullptr};
std::atomic<uintptr_t> destroyed[32];
std::atomic<size_t> destroyed_count{0};

// Those that we displaced. There can be several, because a library may displace us in turn and pass faults back.
struct sigaction displaced[8];
std::atomic<size_t> displaced_count{0};

Span driver_code[3];  // libcuda, and the two libraries that call us from it

struct Registers {
  const uintptr_t *begin = nullptr, *end = nullptr, *stack = nullptr;
};

Fault describe(const siginfo_t& info, const ucontext_t& context, Registers& registers) {
  const auto address = reinterpret_cast<uintptr_t>(info.si_addr);
#if defined(__x86_64__)
  const auto* saved = reinterpret_cast<const uintptr_t*>(context.uc_mcontext.gregs);
  registers = {saved, saved + REG_RSP, reinterpret_cast<const uintptr_t*>(saved[REG_RSP])};
  return {address, saved[REG_RIP], (saved[REG_ERR] & 2) != 0};
#elif defined(__aarch64__)
  const auto* saved = reinterpret_cast<const uintptr_t*>(context.uc_mcontext.regs);
  registers = {saved, saved + 31, reinterpret_cast<const uintptr_t*>(context.uc_mcontext.sp)};
  return {address, context.uc_mcontext.pc, false};
#else
  return {address, 0, false};
#endif
}

// The process is dying inside the driver. If it was handling a destroyed stream, that is the call that we missed.
void record_crash(const Fault& fault, const Registers& registers) {
  // Anywhere else the thread might hold one of the C library's locks, and recording would hang.
  if (!destroyed_count || !fault.is_in_driver()) return;
  uintptr_t stack[kStackWordsSearched] = {};
  peek(reinterpret_cast<uintptr_t>(registers.stack), stack, sizeof stack);
  for (uintptr_t handle : destroyed) {
    if (!handle ||
        (!std::count(registers.begin, registers.end, handle) && !std::count(stack, std::end(stack), handle))) {
      continue;
    }
    return hook([&](Thread& thread) {
      if (thread.depth) return;  // it is in the journal already
      static Name name("a CUDA call");
      Event event;
      init_event(event, thread, Op::Call);
      event.name = Recorder::get().id_of(name);
      event.stream = stream_id(thread, reinterpret_cast<const void*>(handle));
      event.stack = capture_stack(thread, Native::Always);
      Recorder::get().write(event, thread.epoch);
    });
  }
}

void on_signal(int, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  Registers registers;
  const Fault fault = describe(*info, *static_cast<ucontext_t*>(context), registers);
  const bool is_real = info->si_code > 0;  // not sent with kill or raise
  const auto handle = handler.load();
  if (!(is_real && handle && handle(fault))) {
    if (is_real) record_crash(fault, registers);
    if (const auto leave = on_leaving.load()) leave();
    // The instruction faults again when we return, and that goes to the handler we put back.
    struct sigaction next{};
    if (displaced_count) next = displaced[--displaced_count];
    sigaction(SIGSEGV, &next, nullptr);
    if (!is_real) raise(SIGSEGV);
  }
  errno = saved_errno;
}

void install(bool over_others) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (const Module& module : driver_code[0].end ? std::vector<Module>() : loaded_modules()) {
    if (module.file_name().rfind("libcuda.", 0) == 0) driver_code[0] = module.whole;
    if (module.file_name().rfind("libcupti.", 0) == 0) driver_code[1] = module.whole;
    if (module.file_name().rfind("libsanitizer-public.", 0) == 0) driver_code[2] = module.whole;
  }
  struct sigaction current, ours{};
  sigaction(SIGSEGV, nullptr, &current);
  if (current.sa_sigaction == on_signal || (!over_others && current.sa_handler != SIG_DFL)) return;
  if (displaced_count == std::size(displaced)) --displaced_count;
  displaced[displaced_count++] = current;
  ours.sa_sigaction = on_signal;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &ours, nullptr);
}

}  // namespace

bool Fault::is_in_driver() const {
  return std::any_of(std::begin(driver_code), std::end(driver_code),
                     [&](Span code) { return code.holds(instruction); });
}

void catch_faults(bool (*handle)(const Fault&), void (*leave)()) {
  handler = handle, on_leaving = leave;
  install(true);
}

void watch_destroyed_stream(const void* handle) {
  destroyed[destroyed_count++ % std::size(destroyed)] = reinterpret_cast<uintptr_t>(handle);
  install(false);
}

}  // namespace allotrace
