// Hears `allotrace snapshot` ask for holders. It asks through the journal's header, since any signal may be the
// program's own, and a thread of ours looks there, since an idle server makes no call in which we could.
#include <chrono>
#include <thread>

#include "facts.hpp"
#include "recorder/os/background_thread.hpp"

namespace allotrace::facts {
namespace {

constexpr std::chrono::milliseconds kPause{100};
constexpr int kPausesForTheProgram = 3;

std::atomic<Epoch> listened_epoch{0};
std::atomic<uint32_t> being_answered{0};

// A walk holds on to every array, so it is best done by the program's own thread, which then waits for it.
void* listen(void* argument) {
  const Epoch epoch = reinterpret_cast<uintptr_t>(argument);
  pthread_setname_np(pthread_self(), "allotrace");
  for (int waited = 0; Recorder::get().epoch() == epoch; std::this_thread::sleep_for(kPause)) {
    const std::optional<uint32_t> question = Recorder::get().open_question(epoch);
    waited = question ? waited + 1 : 0;
    if (!question || is_running(kWalkOnRequest)) continue;
    being_answered = *question;
    request(kWalkOnRequest);
    if (waited > kPausesForTheProgram) run_requested_here();
  }
  return nullptr;
}

ALLOTRACE_COLD void start(Epoch epoch) {
  if (listened_epoch.exchange(epoch) == epoch || !SizeCap::in_environment()) return;
  if (start_background_thread(listen, reinterpret_cast<void*>(uintptr_t{epoch}))) Recorder::get().answer(1);
}

}  // namespace

void listen_if_capped(Epoch epoch) {
  if (listened_epoch.load(std::memory_order_relaxed) != epoch) start(epoch);
}

ALLOTRACE_EXPORT void allotrace_answer_request() { Recorder::get().answer(being_answered); }

}  // namespace allotrace::facts
