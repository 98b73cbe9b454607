// The process's one recording: its journal, and the lock that puts every thread's events in one order.
#pragma once

#include <atomic>
#include <cerrno>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "recorder/journal/journal.hpp"
#include "recorder/os/arena.hpp"
#include "recorder/os/clock.hpp"
#include "recorder/os/spin_lock.hpp"

#define ALLOTRACE_EXPORT extern "C" __attribute__((visibility("default")))

namespace allotrace {

// Counts the recordings of this process. Ids mean nothing outside the one that gave them out.
using Epoch = uint32_t;

// Counts the times that the ids of texts and frames were forgotten; see journal/definitions.hpp. A cached id is valid
// only until this changes.
using Generation = uint32_t;

struct Event : EventSlot {
  arena::Vector<PointerWord> pointers;
  std::optional<Shape> shape;
  void* stream_handle = nullptr;  // with the default stream spelled out
  Place place;
};

// A fixed text, with its generation and id.
struct Name {
  Name(const char* text = "") : text(text) {}
  const char* text;
  std::atomic<uint64_t> cached{0};
};

// Never call CUDA, Python or the dynamic loader while holding this: their own locks are held when they call us.
using Lock = std::lock_guard<SpinLock>;

class Recorder {
 public:
  // Never destroyed: other threads may still be in CUDA while the process exits.
  static Recorder& get();

  // `target` is the trace that the journal will become. `late`: CUDA may already be in use.
  // `python` runs the compactor; with none, the journal is not compacted.
  bool start(const std::string& target, bool is_main, bool late, const std::string& python);
  // Returns the journal's path, or nothing if no journal was made.
  std::string stop();

  // Stops taking events, and leaves the journal unsealed.
  void abandon() { on_ = false; }

  bool is_on() const { return on_.load(std::memory_order_relaxed); }
  bool is_late() const { return late_.load(std::memory_order_relaxed); }
  Epoch epoch() const { return epoch_.load(std::memory_order_relaxed); }
  Generation generation() const { return generation_.load(std::memory_order_relaxed); }
  // For reading the journal from this process.
  std::string journal_path();
  // Whether this recording has stopped taking events before its time.
  bool has_failed();
  SpinLock& mutex() { return mutex_; }

  // A fact about the run, for the trace's metadata. A lasting one is repeated in later recordings.
  void note(std::string_view key, std::string_view value, bool lasting = false);
  // Says something once on stderr, and keeps it in the trace.
  ALLOTRACE_COLD void notice(const std::string& message);
  // The id of a pool. `instance` tells those of one kind apart.
  int16_t pool(const std::string& library, const std::string& kind, uint64_t instance = 0);

  // The number of another process's request for holders, until it has been answered.
  std::optional<uint32_t> open_question(Epoch epoch);
  void answer(uint32_t question);

  int32_t id_of(Name& name) {
    const uint64_t cached = name.cached.load(std::memory_order_relaxed);
    return cached >> 32 == generation() ? static_cast<int32_t>(cached) : define(name);
  }

  // Puts the event at the end of the journal, and takes it from where it was before.
  void write(Event& event, Epoch epoch);
  // Completes an event where it lies.
  void finish(Event& event, int result, Epoch epoch);
  void clear_flag(Event& event, uint32_t flag, Epoch epoch);
  ALLOTRACE_COLD void erase(Event& event, Epoch epoch);

  // Adds a record to a table of trace/side_tables.py. The ids of `texts` go into the fields that follow its row. It is
  // about the event with that `time`; with none, about the latest event.
  ALLOTRACE_COLD void add_record(std::string_view table, std::string_view record,
                                 const std::vector<std::string_view>& texts, std::optional<int64_t> time = {});

  // These are for callers that hold the lock.
  ALLOTRACE_COLD int32_t id_of(std::string_view text, const Lock&);
  // For a definition that takes this many slots. It may end the generation.
  int32_t new_id(size_t slots, const Lock&);
  // Marks alone make no file, so only so many of them wait in memory for the first CUDA call.
  bool takes_marks(const Lock&) const;
  ALLOTRACE_HOT void write(Event& event, const Lock&);
  // For a new event that will never change, and so need not keep its place.
  void append(Event& event, const Lock&);
  template <class Record>
  void write_record(const Record& record, const Lock&) {
    if (Slot* slot = journal_ ? journal_->take_slots(1) : nullptr) Journal::put(slot, record);
  }

  void set_cuda_started() { cuda_started_ = true; }

 private:
  friend union RecorderInstance;
  Recorder();
  ALLOTRACE_COLD int32_t define(Name& name);
  void begin(bool is_main, const Lock& lock);
  void begin_generation();
  int32_t write_text(bool is_note, std::string_view text, const Lock& lock);
  void write_note(std::string_view key, std::string_view value, const Lock& lock);
  void describe_process(const Lock& lock);
  void after_fork();
  ALLOTRACE_COLD void open_journal(Op op, const Lock& lock);
  Slot* take_slots_for(Event& event, size_t count, const Lock& lock);
  ALLOTRACE_COLD void amend(const AmendmentSlot& amendment, Epoch epoch);
  ALLOTRACE_COLD void move_to_end(Event& event, size_t count, const Lock& lock);
  int64_t now();

  SpinLock mutex_;
  std::atomic<bool> on_{false}, late_{false}, cuda_started_{false};
  std::atomic<Epoch> epoch_{0};
  std::atomic<int64_t> last_time_{0}, origin_time_{0};
  std::atomic<Generation> generation_{0};
  std::unique_ptr<Journal> journal_;
  Clock clock_;
  std::string target_, python_;
  std::unordered_map<std::string, int32_t> texts_;
  int64_t next_id_ = 1, generation_end_ = 0, generation_slots_ = SizeCap::generation_slots(0);
  std::unordered_map<std::string, std::string> noted_;  // in this recording, to write no note twice
  std::vector<std::pair<std::string, std::string>> lasting_;
  std::unordered_map<std::string, int16_t> pools_;
};

// A union does not destroy its member.
extern __attribute__((visibility("hidden"))) union RecorderInstance {
  RecorderInstance() : recorder() {}
  ~RecorderInstance() {}
  Recorder recorder;
} recorder_instance;

ALLOTRACE_INLINE Recorder& Recorder::get() { return recorder_instance.recorder; }

template <class State>
struct KeptState {
  static inline State* state = nullptr;  // never destroyed at exit, like the recorder
  static inline Epoch epoch = -1;

  ALLOTRACE_COLD static void renew() {
    // In place, so that a program with many recordings does not use the arena up.
    static void* const room = arena::allocate(sizeof(State));
    if (state) std::exchange(state, nullptr)->~State();
    state = new (room) State();
    epoch = Recorder::get().epoch();
  }
};

// State that belongs to one recording, and starts afresh with the next. Guarded by the recorder's lock.
template <class State>
ALLOTRACE_INLINE State& state(const Lock&) {
  using Kept = KeptState<State>;
  if (Kept::epoch != Recorder::get().epoch()) Kept::renew();
  return *Kept::state;
}

}  // namespace allotrace
