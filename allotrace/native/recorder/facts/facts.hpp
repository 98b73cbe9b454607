// What a Python program's blocks are to it, and who holds them. These facts go into side tables.
#pragma once

#include "recorder/thread.hpp"

namespace allotrace::facts {

// What PyTorch is doing as it allocates, by the stack that this thread captured last.
class TensorFacts {
 public:
  // This calls PyTorch, and so comes before the lock.
  TensorFacts(const Thread& thread, const Event& allocation);
  // After the allocation itself.
  void write(const Thread& thread, const Event& allocation, const Lock& lock);
  bool is_module_named() const { return is_module_named_; }

 private:
  TensorsRecord record_;
  TextId table_ = 0;  // none if tensors are not watched
  bool is_module_named_ = true;
};

// For a pool's event that has just been written.
void allocated(const Event& event, const TensorFacts& tensor);
void freed(const Event& event);

// Work that needs the interpreter; hooks/facts/tasks.py has the same numbers.
enum Task { kNameModules = 1, kFindRoles = 2, kWalkAfterFailure = 4, kWalkGarbage = 8, kWalkOnRequest = 16 };

// Has the interpreter do a task between two of its instructions. Takes no lock of Python's that a caller could hold.
ALLOTRACE_COLD void request(Task task);
bool is_running(Task task);
// For a thread of our own, when no thread of the program's has got to the tasks. It waits for the GIL.
void run_requested_here();

// From now on, another process can ask for holders.
void listen_if_capped(Epoch epoch);

template <class Record>
void add(std::string_view table, const Record& record, const std::vector<std::string_view>& texts = {},
         std::optional<int64_t> time = {}) {
  Recorder::get().add_record(table, {reinterpret_cast<const char*>(&record), sizeof record}, texts, time);
}

}  // namespace allotrace::facts
