// Turns what the device saw of a launch into a few records for each block. trace/side_tables.py says what they mean.
#include <algorithm>

#include "recorder/cuda/memory_map.hpp"
#include "watch.hpp"

namespace allotrace::kernels {
namespace {

constexpr uint16_t kFlagsOfKind[] = {footprint::Read, footprint::Write,
                                     footprint::Read | footprint::Write | footprint::Atomic};

template <class Record>
void add_record(const char* table, const Record& record, const std::vector<std::string_view>& texts, int64_t time) {
  Recorder::get().add_record(table, {reinterpret_cast<const char*>(&record), sizeof record}, texts, time);
}

// Whether the edges are those of rows of one width, at one pitch.
bool is_strided(const Edges& edges, uint64_t first, uint64_t width, uint64_t pitch) {
  using Wide = unsigned __int128;
  const uint64_t n = edges.count / 2;
  const uint64_t steps = n * (n - 1) / 2, squared_steps = Wide{n} * (n - 1) * (2 * n - 1) / 6;
  uint64_t sum = 0, squares = 0;
  for (const uint64_t start : {first, first + width}) {
    sum += n * start + pitch * steps;
    squares += n * start * start + 2 * start * pitch * steps + pitch * pitch * squared_steps;
  }
  return edges.last == first + (n - 1) * pitch + width && sum == edges.sum && squares == edges.squares;
}

// Memory that is no block of the program's, and that a kernel may use: a module's variable, or the device's heap.
bool is_foreign(uint64_t address) {
  if (const Lock lock(Recorder::get().mutex()); state<MemoryMap>(lock).find(address)) return false;
  return is_drivers_memory(address) || ask_driver(address).memory != Memory::Unknown;
}

class Writer {
 public:
  explicit Writer(const Watched& watched)
      : watched_(watched),
        parts_(reinterpret_cast<const Part*>(watched.host + watched.sizes.at_parts)),
        bounds_(reinterpret_cast<const uint64_t*>(watched.host + sizeof(Run))),
        seen_(reinterpret_cast<const Seen*>(&watched.answer() + 1)),
        flags_(watched.nodes->size()) {}

  void write(bool is_finished) {
    const Answer& answer = watched_.answer();
    const Stray* strays = is_finished ? reinterpret_cast<const Stray*>(seen_ + watched_.sizes.parts) : answer.early;
    const uint32_t count = is_finished ? std::min(answer.stray_count, watched_.sizes.stray_slots) : kEarlyStrays;
    for (size_t node = 0; is_finished && node < flags_.size(); ++node) {
      for (size_t i = 0; i < (*watched_.nodes)[node].given.size(); ++i)
        write_part(node, watched_.launched[node].first_part + i);
    }
    for (const Stray* stray = strays; stray < strays + count; ++stray) {
      if (__atomic_load_n(&stray->is_set, __ATOMIC_ACQUIRE)) write_stray(*stray);
    }
    for (size_t node = 0; node < flags_.size(); ++node) {
      if (!watched_.launched[node].is_watched) continue;
      const Node& planned = (*watched_.nodes)[node];
      WatchesRecord record;
      record.launch_time = planned.time;
      record.flags = flags_[node] | (planned.kernel->history.is_own ? watch::Own : 0) |
                     (!is_finished            ? watch::Unfinished
                      : answer.has_overflowed ? watch::Overflowed
                                              : 0);
      add_record("watches", record, {}, watched_.time);
    }
  }

 private:
  void write_part(size_t node, uint32_t index) {
    const Part& part = parts_[index];
    const Seen& seen = seen_[index];
    const auto [read, write, atomic] = seen.witnesses;
    FootprintsRecord record;
    record.block = part.head.start;
    const uint16_t rough = seen.is_rough ? footprint::Rough : 0;
    record.flags = rough | footprint::Read | (read.is_set ? 0 : footprint::Atomic);
    write_runs(node, part, seen.edges[Read], record, seen.probed.is_set ? seen.probed : read.is_set ? read : atomic);
    record.flags = rough | footprint::Write | (write.is_set ? 0 : footprint::Atomic);
    write_runs(node, part, seen.edges[Write], record, write.is_set ? write : atomic);
  }

  void write_runs(size_t node, const Part& part, const Edges& edges, FootprintsRecord record, const Witness& witness) {
    const uint32_t shift = part.head.bits & head::Shift;
    const auto edge = [&](uint32_t i) { return uint64_t{~edges.first[i]}; };
    const auto put = [&](uint64_t first, uint64_t last, bool is_exact) {
      FootprintsRecord run = record;
      run.start = part.head.start + (first << shift), run.end = std::min(part.head.start + (last << shift), part.end);
      if (is_exact && !(record.flags & footprint::Rough)) run.flags |= footprint::Exact;
      write_footprint(node, run, witness, part.head.start + witness.offset);
    };
    if (edges.count > 2 && (edge(2) - edge(0)) << shift <= UINT32_MAX &&
        is_strided(edges, edge(0), edge(1) - edge(0), edge(2) - edge(0))) {
      record.width = (edge(1) - edge(0)) << shift, record.pitch = (edge(2) - edge(0)) << shift;
      return put(edge(0), edges.last, true);
    }
    for (uint32_t i = 0; i < std::min(edges.count, kEdges); i += 2) {
      const bool is_rest = i + 2 == kEdges && edges.count > kEdges;
      put(edge(i), is_rest ? edges.last : edge(i + 1), !is_rest);
    }
  }

  void write_stray(const Stray& stray) {
    if (stray.node >= flags_.size() || stray.kind > Atomic) return;
    if (stray.region >= (stray.is_part ? watched_.sizes.parts : watched_.sizes.bounds + 1)) return;
    if (!stray.is_part && !watched_.sizes.bounds) return void(flags_[stray.node] |= watch::Overflowed);
    FootprintsRecord record;
    record.flags = kFlagsOfKind[stray.kind] | (stray.is_part ? footprint::OneInstruction : footprint::Stray);
    record.start = stray.high ? ~stray.low : stray.address;
    record.end = stray.high ? stray.high : end_of(stray.address, stray.witness.size);
    record.block = stray.is_part ? parts_[stray.region].head.start : stray.region % 2 ? bounds_[stray.region - 1] : 0;
    if (!record.block && is_foreign(stray.address)) return void(flags_[stray.node] |= watch::ReadForeign);
    if (!stray.is_part && (stray.is_pointed_at || has_argument_into(stray))) record.flags |= footprint::PointedAt;
    write_footprint(stray.node, record, stray.witness, stray.address);
  }

  bool has_argument_into(const Stray& stray) const {
    const std::vector<uint64_t>& words = (*watched_.nodes)[stray.node].words;
    return std::any_of(words.begin(), words.end(), [&](uint64_t word) {
      return std::upper_bound(bounds_, bounds_ + watched_.sizes.bounds, word) == bounds_ + stray.region;
    });
  }

  void write_footprint(size_t index, FootprintsRecord record, const Witness& witness, uint64_t address) const {
    const Node& node = (*watched_.nodes)[index];
    const Launched& launched = watched_.launched[index];
    record.launch_time = node.time;
    record.address = address, record.size = std::min<uint32_t>(witness.size, UINT8_MAX), record.pc = witness.pc;
    record.cta_x = witness.cta % launched.grid_x, record.cta_y = witness.cta / launched.grid_x % launched.grid_y;
    record.cta_z = witness.cta / launched.grid_x / launched.grid_y;
    record.thread_x = witness.thread % launched.block_x,
    record.thread_y = witness.thread / launched.block_x % launched.block_y;
    record.thread_z = witness.thread / launched.block_x / launched.block_y;
    const LineTable::Place place = node.kernel->module->lines.at(node.kernel->name, uint32_t(witness.pc - launched.pc));
    record.line = place.line;
    add_record("footprints", record, {place.file}, watched_.time);
  }

  const Watched& watched_;
  const Part* const parts_;
  const uint64_t* const bounds_;
  const Seen* const seen_;
  std::vector<uint8_t> flags_;  // by node
};

}  // namespace

void write_footprints(const Watched& watched, bool is_finished) { Writer(watched).write(is_finished); }

}  // namespace allotrace::kernels
