#include "detached_process.hpp"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

namespace allotrace {
namespace {

constexpr size_t kStackBytes = 256 << 10;

std::vector<char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

struct Spawn {
  std::vector<char*> arguments, environment;
  posix_spawn_file_actions_t files{};
  posix_spawnattr_t attributes{};
  int error = ECHILD;
};

// Runs in a child that shares our memory while our thread waits, and leaves its own child to the system's init.
int spawn_and_leave(void* argument) {
  Spawn& spawn = *static_cast<Spawn*>(argument);
  spawn.error = posix_spawn(nullptr, spawn.arguments[0], &spawn.files, &spawn.attributes, spawn.arguments.data(),
                            spawn.environment.data());
  return 0;
}

}  // namespace

int start_detached(const std::vector<std::string>& command, const std::vector<std::string>& environment,
                   const std::string& input) {
  Spawn spawn{pointers_to(command), pointers_to(environment)};
  std::vector<char> stack(kStackBytes);
  posix_spawn_file_actions_init(&spawn.files);
  posix_spawn_file_actions_addopen(&spawn.files, 0, input.c_str(), O_RDWR, 0);
  for (const int output : {1, 2}) posix_spawn_file_actions_addopen(&spawn.files, output, "/dev/null", O_WRONLY, 0);
  sigset_t all, none, before;
  sigfillset(&all);
  sigemptyset(&none);
  posix_spawnattr_init(&spawn.attributes);
  posix_spawnattr_setsigmask(&spawn.attributes, &none);
  posix_spawnattr_setflags(&spawn.attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  // The program's handlers must not run in the child. Unlike fork, this copies no memory, runs no atfork handler, and
  // asks for no signal when the child ends.
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t child = clone(spawn_and_leave, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &spawn);
  if (child < 0) spawn.error = errno;
  if (child > 0) syscall(SYS_wait4, child, nullptr, __WCLONE, nullptr);  // waitpid() would act on a pthread_cancel
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  posix_spawnattr_destroy(&spawn.attributes);
  posix_spawn_file_actions_destroy(&spawn.files);
  return spawn.error;
}

}  // namespace allotrace
