#include "recorder.hpp"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>

namespace allotrace {
namespace {

constexpr size_t kMaxText = 1 << 16;
constexpr size_t kMaxWaitingSlots = 1 << 15;

// The only part of the environment that a trace holds.
constexpr const char* kSettings[] = {"CUDA_VISIBLE_DEVICES",
                                     "CUDA_LAUNCH_BLOCKING",
                                     "PYTORCH_ALLOC_CONF",
                                     "PYTORCH_CUDA_ALLOC_CONF",
                                     "PYTORCH_NO_CUDA_MEMORY_CACHING",
                                     "CUPY_GPU_MEMORY_LIMIT",
                                     "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM",
                                     "XLA_PYTHON_CLIENT_ALLOCATOR",
                                     "XLA_PYTHON_CLIENT_PREALLOCATE",
                                     "XLA_PYTHON_CLIENT_MEM_FRACTION",
                                     "RANK",
                                     "LOCAL_RANK",
                                     "WORLD_SIZE",
                                     "OMPI_COMM_WORLD_RANK",
                                     "PMI_RANK",
                                     "PMIX_RANK",
                                     "SLURM_PROCID"};

int64_t clock_ns(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * int64_t{1000000000} + now.tv_nsec;
}

// Word by word: a copy of unknown length compiles to an instruction that takes longer to start than these to finish.
PointersSlot pointers_slot(uint32_t back, const PointerWord* words, size_t left) {
  static_assert(PointersSlot::kCapacity == 5);
  const auto at = [&](size_t index) { return index < left ? words[index] : PointerWord{}; };
  const uint8_t count = std::min(PointersSlot::kCapacity, left);
  return {SlotType::Pointers, count, back, {at(0), at(1), at(2), at(3), at(4)}};
}

}  // namespace

Recorder& Recorder::get() {
  static Recorder* const recorder = new Recorder;
  return *recorder;
}

Recorder::Recorder() {
  pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().after_fork(); });
}

void Recorder::after_fork() {
  mutex_.unlock();
  const Lock lock(mutex_);
  journal_.reset();
  ++epoch_;
  // CUDA cannot be used in the child of a process that has started it, so there would be nothing to record.
  if (cuda_started_) on_ = false;
  if (on_) begin(false, lock);
}

bool Recorder::start(const std::string& target, bool is_main, bool late) {
  const Lock lock(mutex_);
  if (on_) return false;
  target_ = target;
  late_ = late;
  ++epoch_;
  begin(is_main, lock);
  on_ = true;
  return true;
}

void Recorder::begin(bool is_main, const Lock&) {
  const int64_t started = clock_ns(CLOCK_REALTIME);
  char suffix[64];
  std::snprintf(suffix, sizeof suffix, ".%s%d-%llx.journal", is_main ? "" : "child-", getpid(),
                static_cast<unsigned long long>(started));
  journal_ = std::make_unique<Journal>(target_ + suffix, started);
  origin_time_ = clock_ns(CLOCK_MONOTONIC);
  last_time_ = 0;
  texts_.clear();
  next_text_ = 1;
  for (const auto& [key, value] : lasting_) write_note(key, value);
  if (late_) write_note("late", "1");
}

void Recorder::describe_process() {
  std::ifstream command("/proc/self/cmdline");
  write_note("command", std::string(std::istreambuf_iterator<char>(command), {}));
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  write_note("host", host);
  write_note("pid", std::to_string(getpid()));
  for (const char* name : kSettings) {
    if (const char* value = std::getenv(name)) write_note(std::string("setting.") + name, value);
  }
}

std::string Recorder::stop() {
  const Lock lock(mutex_);
  const bool in_good_order = on_.exchange(false);
  ++epoch_;
  std::string path;
  if (journal_ && journal_->is_open()) {
    write_note("ended", std::to_string(clock_ns(CLOCK_REALTIME)));
    if (in_good_order) journal_->seal();
    journal_->unlock();
    path = journal_->path();
  }
  journal_.reset();
  return path;
}

std::string Recorder::journal_path() {
  const Lock lock(mutex_);
  return journal_ && journal_->is_open() ? journal_->path() : "";
}

bool Recorder::has_failed() {
  const Lock lock(mutex_);
  return journal_ && (journal_->has_failed() || !on_);
}

ALLOTRACE_EXPORT int allotrace_has_failed() { return Recorder::get().has_failed(); }

void Recorder::write_text(int32_t id, bool is_note, std::string_view text) {
  text = text.substr(0, kMaxText);
  const size_t count = std::max<size_t>(1, (text.size() + TextSlot::kCapacity - 1) / TextSlot::kCapacity);
  const Place place = journal_ ? journal_->take(count) : Place{};
  for (size_t i = 0; place.slot && i < count; ++i) {
    TextSlot piece;
    piece.id = id;
    piece.is_note = is_note;
    piece.length = text.copy(piece.text, TextSlot::kCapacity, i * TextSlot::kCapacity);
    Journal::put(place.slot + i, piece);
  }
}

void Recorder::write_note(std::string_view key, std::string_view value) {
  write_text(next_text_++, true, std::string(key).append(1, '\0').append(value));
}

void Recorder::note(std::string_view key, std::string_view value, bool lasting) {
  const Lock lock(mutex_);
  if (lasting) lasting_.emplace_back(key, value);
  write_note(key, value);
}

void Recorder::notice(const std::string& message) {
  note("notice", message);
  {
    const Lock lock(mutex_);
    const std::pair<std::string, std::string> said("said", message);
    if (std::find(lasting_.begin(), lasting_.end(), said) != lasting_.end()) return;
    lasting_.push_back(said);
  }
  say(message);
}

int16_t Recorder::pool(const std::string& library, const std::string& kind, uint64_t instance) {
  const Lock lock(mutex_);
  const std::string name = library + " " + kind;
  // Ids are 16 bits wide. A program that makes pools without end gets one id for all the later ones of a kind.
  const std::string key = name + " " + std::to_string(pools_.size() < 30000 ? instance : 0);
  const auto [entry, is_new] = pools_.try_emplace(key, pools_.size() + 1);
  if (is_new) {
    lasting_.emplace_back("pool", name);
    write_note("pool", name);
  }
  return entry->second;
}

int32_t Recorder::id_of(std::string_view text, const Lock&) {
  if (text.empty()) return 0;
  const auto [entry, is_new] = texts_.try_emplace(std::string(text), next_text_);
  if (is_new) write_text(next_text_++, false, text);
  return entry->second;
}

int32_t Recorder::id_of(Name& name) {
  const uint64_t cached = name.cached.load(std::memory_order_relaxed);
  if (cached >> 32 == epoch()) return static_cast<int32_t>(cached);
  const Lock lock(mutex_);
  const int32_t id = id_of(name.text, lock);
  name.cached.store(uint64_t{epoch()} << 32 | id, std::memory_order_relaxed);
  return id;
}

void Recorder::add_record(std::string_view table, std::string_view record, const std::vector<std::string_view>& texts,
                          std::optional<int64_t> time) {
  const Lock lock(mutex_);
  const bool fits =
      record.size() <= SideRecordSlot::kCapacity && sizeof(Row) + texts.size() * sizeof(TextId) <= record.size();
  if (!fits || !on_ || !journal_ || journal_->waiting() > kMaxWaitingSlots) return;
  SideRecordSlot slot;
  slot.length = record.copy(reinterpret_cast<char*>(slot.record), record.size());
  for (const std::string_view text : texts) {
    const TextId id = id_of(text, lock);
    std::memcpy(slot.record + sizeof(Row) + slot.texts++ * sizeof id, &id, sizeof id);
  }
  slot.table = id_of(table, lock);
  slot.is_exact = time.has_value();
  slot.time = time.value_or(last_time_.load(std::memory_order_relaxed));
  write_record(slot, lock);
}

// Later than every event so far: readers work out from the times which events fell inside a call.
int64_t Recorder::now() const {
  return std::max(clock_ns(CLOCK_MONOTONIC) - origin_time_.load(std::memory_order_relaxed),
                  last_time_.load(std::memory_order_relaxed) + 1);
}

void Recorder::write(Event& event, Epoch epoch) {
  const Lock lock(mutex_);
  if (epoch == this->epoch()) write(event, lock);
}

void Recorder::write(Event& event, const Lock&) {
  if (!journal_) return;
  if (!journal_->is_open() && !journal_->has_failed()) {
    // Marks alone make no file.
    if (event.op != Op::MarkBegin && event.op != Op::MarkEnd) {
      describe_process();
      journal_->open();
    } else if (journal_->waiting() > kMaxWaitingSlots) {
      return;
    }
  }
  const size_t pointer_slots = (event.pointers.size() + PointersSlot::kCapacity - 1) / PointersSlot::kCapacity;
  const size_t count = 1 + pointer_slots + event.shape.has_value();
  Place old = std::move(event.place);
  event.place = {};
  // An event that nothing has followed is rewritten where it lies, and keeps its time.
  const bool stays = journal_->is_last(old) && journal_->has_room(count - std::min(count, old.count));
  if (stays) {
    event.time = reinterpret_cast<EventSlot*>(old.slot)->time;
    event.place = journal_->resize(std::move(old), count);
  } else {
    event.place = journal_->take(count);
    if (!event.place.slot) {
      if (!old.count) journal_->count_lost();
      event.place.count = count;
      return;
    }
    event.time = now();
    last_time_.store(event.time, std::memory_order_relaxed);
  }
  Slot* const slot = event.place.slot;
  for (size_t i = 0; i < pointer_slots; ++i) {
    const size_t first = i * PointersSlot::kCapacity;
    Journal::put(slot + 1 + i, pointers_slot(i + 1, &event.pointers[first], event.pointers.size() - first));
  }
  if (event.shape) Journal::put(slot + count - 1, ShapeSlot{SlotType::Shape, uint32_t(count - 1), *event.shape});
  // A kill before the erase leaves the call twice, so the old copy names the time of the new one for the reader.
  if (!stays && old.chunk) reinterpret_cast<EventSlot*>(old.slot)->duration = -event.time;
  Journal::put<EventSlot>(slot, event);
  if (!stays) journal_->erase(old);
}

void Recorder::finish(Event& event, int result, Epoch epoch) {
  // After a fork the chunk is not mapped; after a stop the journal may already be being read.
  if (!event.place.chunk || epoch != this->epoch()) return;
  auto* written = reinterpret_cast<EventSlot*>(event.place.slot);
  written->duration = now() - event.time;
  std::atomic_signal_fence(std::memory_order_release);
  written->result = result;
  event.place = {};
}

void Recorder::clear_flag(Event& event, uint32_t flag) {
  if (event.place.chunk) reinterpret_cast<EventSlot*>(event.place.slot)->flags &= ~flag;
  event.place = {};
}

void Recorder::erase(Event& event, Epoch epoch) {
  const Lock lock(mutex_);
  if (epoch == this->epoch() && journal_) journal_->erase(event.place);
  event.place = {};
}

}  // namespace allotrace
