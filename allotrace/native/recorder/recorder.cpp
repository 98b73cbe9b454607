#include "recorder.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <utility>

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

size_t slots_of(const Event& event) {
  return 1 + (event.pointers.size() + PointersSlot::kCapacity - 1) / PointersSlot::kCapacity + event.shape.has_value();
}

// The slots that follow the event's own.
ALLOTRACE_HOT void put_details(Slot* slot, const Event& event) {
  uint32_t back = 1;
  const PointerWord* words = event.pointers.data();
  for (size_t left = event.pointers.size(), count; left; left -= count, words += count, ++back) {
    count = std::min(PointersSlot::kCapacity, left);
    // Word by word: a copy of unknown length compiles to an instruction that takes longer to start than these to end.
    const auto at = [&](size_t index) { return words[index < count ? index : 0]; };
    static_assert(PointersSlot::kCapacity == 5);
    Journal::put(slot + back,
                 PointersSlot{SlotType::Pointers, uint8_t(count), back, {at(0), at(1), at(2), at(3), at(4)}});
  }
  if (event.shape) Journal::put(slot + back, ShapeSlot{SlotType::Shape, back, *event.shape});
}

void put(Slot* slot, const Event& event) {
  if (!event.pointers.empty() || event.shape) put_details(slot, event);
  Journal::put<EventSlot>(slot, event);
}

// The store that came before this went to a chunk that nobody had read yet, or else this says so.
bool is_settled(const Place& place) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return place.chunk && place.chunk->is_settled.load(std::memory_order_relaxed);
}

AmendmentSlot erasure_of(int64_t time) { return {SlotType::Amendment, true, 0, 0, time, 0}; }

}  // namespace

Recorder::Recorder() {
  pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().after_fork(); });
}

// Made before all else in this library.
RecorderInstance recorder_instance __attribute__((init_priority(101)));

void Recorder::after_fork() {
  mutex_.unlock();
  const Lock lock(mutex_);
  journal_.reset();
  ++epoch_;
  // CUDA cannot be used in the child of a process that has started it, so there would be nothing to record.
  if (cuda_started_) on_ = false;
  if (on_) begin(false, lock);
}

bool Recorder::start(const std::string& target, bool is_main, bool late, const std::string& python) {
  const Lock lock(mutex_);
  if (on_) return false;
  target_ = target;
  python_ = python;
  late_ = late;
  ++epoch_;
  begin(is_main, lock);
  on_ = true;
  return true;
}

void Recorder::begin(bool is_main, const Lock& lock) {
  const int64_t started = clock_ns(CLOCK_REALTIME);
  char suffix[64];
  std::snprintf(suffix, sizeof suffix, ".%s%d-%llx.journal", is_main ? "" : "child-", getpid(),
                static_cast<unsigned long long>(started));
  const bool had_folder = !is_main || std::getenv("ALLOTRACE_KEEPER");  // the run began in another process
  journal_ = std::make_unique<Journal>(target_ + suffix, started, had_folder);
  journal_->allow_compactor(python_);
  origin_time_ = clock_ns(CLOCK_MONOTONIC);
  last_time_ = 0;
  noted_.clear();
  next_id_ = 1;
  generation_slots_ = SizeCap::generation_slots(journal_->cap_bytes());
  begin_generation();
  for (const auto& [key, value] : lasting_) write_note(key, value, lock);
  if (late_) write_note("late", "1", lock);
}

void Recorder::describe_process(const Lock& lock) {
  std::ifstream command("/proc/self/cmdline");
  write_note("command", std::string(std::istreambuf_iterator<char>(command), {}), lock);
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  write_note("host", host, lock);
  write_note("pid", std::to_string(getpid()), lock);
  for (const char* name : kSettings) {
    if (const char* value = std::getenv(name)) write_note(std::string("setting.") + name, value, lock);
  }
}

std::string Recorder::stop() {
  const Lock lock(mutex_);
  const bool in_good_order = on_.exchange(false);
  ++epoch_;
  std::string path;
  if (journal_ && journal_->is_open()) {
    write_note("ended", std::to_string(clock_ns(CLOCK_REALTIME)), lock);
    if (in_good_order) journal_->seal();
    if (journal_->restore_at_end()) path = journal_->path();
    journal_->unlock();
  }
  journal_.reset();
  return path;
}

std::string Recorder::journal_path() {
  const Lock lock(mutex_);
  return journal_ && journal_->is_open() ? journal_->readable_path() : "";
}

bool Recorder::has_failed() {
  const Lock lock(mutex_);
  return journal_ && (journal_->has_failed() || !on_);
}

ALLOTRACE_EXPORT int allotrace_has_failed() { return Recorder::get().has_failed(); }

std::optional<uint32_t> Recorder::open_question(Epoch epoch) {
  const Lock lock(mutex_);
  const HeaderSlot* header = on_ && epoch == this->epoch() && journal_ ? journal_->header() : nullptr;
  const uint32_t asked = header ? __atomic_load_n(&header->asked, __ATOMIC_RELAXED) : 0;
  return header && asked > header->answered ? std::optional(asked) : std::nullopt;
}

void Recorder::answer(uint32_t question) {
  const Lock lock(mutex_);
  if (journal_ && journal_->header()) journal_->header()->answered = question;
}

void Recorder::begin_generation() {
  ++generation_;
  texts_.clear();
  generation_end_ = (next_id_ / generation_slots_ + 1) * generation_slots_;
}

// Ids count slots, so that the size cap can tell a definition's generation from its id.
int32_t Recorder::new_id(size_t slots, const Lock&) {
  if (next_id_ >= generation_end_) begin_generation();
  if (next_id_ > INT32_MAX && journal_) journal_->fail(EOVERFLOW);
  return std::exchange(next_id_, next_id_ + slots);
}

bool Recorder::takes_marks(const Lock&) const { return journal_ && journal_->waiting() <= kMaxWaitingSlots; }

int32_t Recorder::write_text(bool is_note, std::string_view text, const Lock& lock) {
  text = text.substr(0, kMaxText);
  const size_t count = std::max<size_t>(1, (text.size() + TextSlot::kCapacity - 1) / TextSlot::kCapacity);
  const int32_t id = new_id(count, lock);
  Slot* const slots = journal_ ? journal_->take_slots(count) : nullptr;
  for (size_t i = 0; slots && i < count; ++i) {
    TextSlot piece;
    piece.id = id;
    piece.is_note = is_note;
    piece.length = text.copy(piece.text, TextSlot::kCapacity, i * TextSlot::kCapacity);
    Journal::put(slots + i, piece);
  }
  return id;
}

void Recorder::write_note(std::string_view key, std::string_view value, const Lock& lock) {
  write_text(true, std::string(key).append(1, '\0').append(value), lock);
}

void Recorder::note(std::string_view key, std::string_view value, bool lasting) {
  const Lock lock(mutex_);
  const std::pair<std::string, std::string> note(key, value);
  if (lasting && std::find(lasting_.begin(), lasting_.end(), note) == lasting_.end()) lasting_.push_back(note);
  // Notices add up. Any other note replaces the last one of its key.
  const auto [last, is_new] = noted_.try_emplace(key == "notice" ? note.first + note.second : note.first);
  if (std::exchange(last->second, note.second) != note.second || is_new) write_note(key, value, lock);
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
  // Ids are 16 bits wide, and a size cap keeps every pool's note. A program that makes pools without end gets one id
  // for all the later ones of a kind.
  const size_t most = std::min<size_t>(30000, generation_slots_ / 4);
  const std::string key = name + " " + std::to_string(pools_.size() < most ? instance : 0);
  const auto [entry, is_new] = pools_.try_emplace(key, pools_.size() + 1);
  if (is_new) {
    lasting_.emplace_back("pool", name);
    write_note("pool", name, lock);
  }
  return entry->second;
}

int32_t Recorder::id_of(std::string_view text, const Lock& lock) {
  if (text.empty()) return 0;
  std::string key(text.substr(0, kMaxText));
  if (const auto found = texts_.find(key); found != texts_.end()) return found->second;
  const int32_t id = write_text(false, key, lock);
  texts_.emplace(std::move(key), id);
  return id;
}

int32_t Recorder::define(Name& name) {
  const Lock lock(mutex_);
  const int32_t id = id_of(name.text, lock);
  name.cached.store(uint64_t{generation()} << 32 | uint32_t(id), std::memory_order_relaxed);
  return id;
}

void Recorder::add_record(std::string_view table, std::string_view record, const std::vector<std::string_view>& texts,
                          std::optional<int64_t> time) {
  const Lock lock(mutex_);
  const bool fits =
      record.size() <= SideRecordSlot::kCapacity && sizeof(Row) + texts.size() * sizeof(TextId) <= record.size();
  if (!fits || !on_ || !takes_marks(lock)) return;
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
int64_t Recorder::now() {
  return std::max(clock_.now() - origin_time_.load(std::memory_order_relaxed),
                  last_time_.load(std::memory_order_relaxed) + 1);
}

void Recorder::write(Event& event, Epoch epoch) {
  const Lock lock(mutex_);
  if (epoch == this->epoch()) write(event, lock);
}

// Marks alone make no file.
void Recorder::open_journal(Op op, const Lock& lock) {
  if (journal_->has_failed() || op == Op::MarkBegin || op == Op::MarkEnd) return;
  describe_process(lock);
  journal_->open();
}

// At the end of the journal, and so with a new time.
Slot* Recorder::take_slots_for(Event& event, size_t count, const Lock& lock) {
  if (!journal_->is_open()) open_journal(event.op, lock);
  Slot* const slot = journal_->take_slots(count);
  if (slot) {
    event.time = now();
    last_time_.store(event.time, std::memory_order_relaxed);
  } else if (!event.place.count) {
    journal_->count_lost();
  }
  return slot;
}

void Recorder::append(Event& event, const Lock& lock) {
  Slot* const slot = journal_ ? take_slots_for(event, slots_of(event), lock) : nullptr;
  if (!slot) return;
  put(slot, event);
  journal_->stay_in_place(event.time);
}

void Recorder::write(Event& event, const Lock& lock) {
  if (!journal_) return;
  const size_t count = slots_of(event);
  Place& place = event.place;
  const bool is_new = !place.chunk;
  if (is_new) {
    Slot* const slot = take_slots_for(event, count, lock);
    journal_->note_place(place, slot, count);
    if (!slot) return;
  } else if (journal_->is_last(place) && journal_->has_room(count - std::min(count, place.count))) {
    // An event that nothing has followed is rewritten where it lies, and keeps its time.
    event.time = reinterpret_cast<EventSlot*>(place.slot)->time;
    journal_->resize(place, count);
  } else {
    return move_to_end(event, count, lock);
  }
  put(place.slot, event);
  if (is_new) journal_->stay_in_place(event.time);
}

void Recorder::move_to_end(Event& event, size_t count, const Lock& lock) {
  const int64_t old_time = event.time;
  Slot* const slot = take_slots_for(event, count, lock);
  Place old = std::exchange(event.place, {});
  journal_->note_place(event.place, slot, count);
  if (!slot) return;
  // A kill before the erase leaves the call twice, so the old copy names the time of the new one for the reader.
  reinterpret_cast<EventSlot*>(old.slot)->duration = -event.time;
  put(slot, event);
  if (is_settled(old)) write_record(erasure_of(old_time), lock);
  journal_->erase(old);
  journal_->stay_in_place(event.time);
}

void Recorder::finish(Event& event, int result, Epoch epoch) {
  // After a fork the chunk is not mapped; after a stop the journal may already be being read.
  if (!event.place.chunk || epoch != this->epoch()) return;
  auto* written = reinterpret_cast<EventSlot*>(event.place.slot);
  const int64_t duration = written->duration = now() - event.time;
  std::atomic_signal_fence(std::memory_order_release);
  written->result = result;
  if (is_settled(event.place)) amend({SlotType::Amendment, false, int16_t(result), 0, event.time, duration}, epoch);
  event.place.clear();
}

void Recorder::clear_flag(Event& event, uint32_t flag, Epoch epoch) {
  if (event.place.chunk) reinterpret_cast<EventSlot*>(event.place.slot)->flags &= ~flag;
  if (is_settled(event.place)) amend({SlotType::Amendment, false, event.result, flag, event.time, 0}, epoch);
  event.place.clear();
}

void Recorder::amend(const AmendmentSlot& amendment, Epoch epoch) {
  const Lock lock(mutex_);
  if (epoch == this->epoch()) write_record(amendment, lock);
}

void Recorder::erase(Event& event, Epoch epoch) {
  const Lock lock(mutex_);
  if (epoch == this->epoch() && journal_) {
    if (is_settled(event.place)) write_record(erasure_of(event.time), lock);
    journal_->erase(event.place);
  }
  event.place.clear();
}

}  // namespace allotrace
