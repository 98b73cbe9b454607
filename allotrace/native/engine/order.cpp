// The second pass: walks the events, and tells the clocks and the hazards what each one means.
#include <optional>
#include <set>

#include "hazards.hpp"

namespace allotrace {
namespace {

// What a graph does each time it is launched.
struct Work {
  std::vector<int32_t> accesses, waits, records;
  std::vector<Row> values;  // its writes of values, and its waits for values from outside it
  bool calls_host = false;
};

struct Executable {
  CaptureId work = kNone;
  bool is_edited = false;  // its accesses are no longer known
  Point last_launch;
};

// Something that takes effect when a call returns, which may be after other threads' calls have begun.
struct Return {
  int64_t time;
  Row row;
  BlockId released;
  Point learned;
  bool operator<(const Return& other) const { return time != other.time ? time > other.time : row < other.row; }
};

enum class Blocks { No, Before, Weakly, Yes };

class OrderPass {
 public:
  // With `promised_only`, the waits that CUDA makes in practice and does not promise are left out.
  explicit OrderPass(bool promised_only) : promised_only_(promised_only) {}

  bool has_graphs() const { return !works_.empty(); }

  // Goes on from where the last window ended.
  void run(const OrderInputs& in, const View<Pair>& carried, const OrderWindow& window, CaptureId* capture) {
    in_ = in, capture_ = capture, has_several_devices_ = window.has_several_devices;
    hazards_.begin_window(carried);
    end_access_ = 0;
    while (end_access_ < in_.accesses.count && in_.accesses[end_access_].row < window.first_new) ++end_access_;
    for (Row row = window.first_new; row < e_.count; ++row) {
      if (!returns_.empty()) return_until(e_.time[row]);
      // Frameworks follow a copy that blocks weakly with a real sync at once, and then nothing rests on it.
      if (weak_stream_) weak_waits += e_.op[row] != Op::StreamSync || e_.stream[row] != *weak_stream_;
      weak_stream_.reset();
      first_access_ = end_access_;
      while (end_access_ < in_.accesses.count && in_.accesses[end_access_].row <= row) ++end_access_;
      step(row);
    }
    if (!window.is_last) return end_window();
    weak_waits += weak_stream_.has_value();
    return_until(INT64_MAX);
  }

  void visit(References& references) {
    clocks_.visit(references);
    hazards_.visit(references);
    for (Return& pending : returns_) references.row(pending.row), references.block(pending.released);
    for (Work& work : works_) {
      for (int32_t& access : work.accesses) references.access(access);
      for (Row& row : work.values) references.row(row);
    }
  }

  std::vector<Pair>& pairs() { return hazards_.pairs; }
  int64_t weak_waits = 0;

 private:
  void end_window() {
    clocks_.trim();
    hazards_.end_window();
    // To wait for finished work is to wait for nothing, as for an event that was never recorded.
    for (auto it = events_.begin(); it != events_.end();) {
      bool is_over = !it->second.is_foreign;
      it->second.point.each(
          [&](Stamp stamp) { is_over &= clocks_.is_finished(stamp) && clocks_.track(stamp.track).capture == kNone; });
      it = is_over ? events_.erase(it) : std::next(it);
    }
  }

  void step(Row row) {
    const Op op = e_.op[row];
    if (op == Op::CaptureEnd) return end_capture(row);  // a failure ends it too
    // Work that never returned may have been queued; nothing else can be relied on.
    const bool is_work = op == Op::Launch || op == Op::Copy || op == Op::Memset || op == Op::Prefetch;
    if (!e_.succeeded(row) && !(is_work && e_.result[row] == kPending)) return;
    if (e_.stream[row] == kNone && e_.graph[row] != kNone && op != Op::GraphInstantiate && op != Op::GraphDestroy) {
      return capture(row, work_of_graph(e_.graph[row]));
    }
    if (is_work) return work(row);
    switch (op) {
      case Op::Call:
        return unknown_call(row);
      case Op::Share:
        if (e_.cuda_event[row] != kNone) events_[e_.cuda_event[row]].is_foreign = true;
        return;
      case Op::Alloc:
        return allocate(row);
      case Op::Free:
      case Op::Reclaim:
        return free(row);
      case Op::StreamCreate:
        return clocks_.create_stream(e_.stream[row], e_.device[row], e_.flags[row]);
      case Op::StreamDestroy:
        return clocks_.destroy_stream(e_.stream[row]);
      case Op::StreamSync:
      case Op::StreamQuery:
        return on_return(row, clocks_.act(track_of(row), row));
      case Op::EventCreate:
        if (e_.has(row, flag::External)) events_[e_.cuda_event[row]].is_foreign = true;
        return;
      case Op::EventRecord:
        return record(row);
      case Op::StreamWait:
        return wait(row);
      case Op::EventSync:
      case Op::EventQuery:
        if (events_[e_.cuda_event[row]].is_foreign) hazards_.unknown_sync(row);
        return on_return(row, events_[e_.cuda_event[row]].point);
      case Op::DeviceSync:
      case Op::DeviceReset:
        return on_return(row, clocks_.everything(e_.device[row]));
      case Op::HostFunction:
        // It may signal the host, by means that we cannot see, at any time after the work before it.
        if (!is_captured(row)) clocks_.host_learns(clocks_.act(track_of(row), row), row);
        return;
      case Op::HostRead:
      case Op::HostWrite:
        for (int64_t index = first_access_; index < end_access_; ++index) hazards_.host_access(index, row);
        return;
      case Op::WriteValue:
      case Op::WaitValue:
        return value(row);
      case Op::CaptureBegin:
        capture_[row] = works_.size();
        works_.emplace_back();
        return clocks_.begin_capture(e_.stream[row], e_.device[row], capture_[row]);
      case Op::GraphInstantiate:
        executables_[e_.graph[row]].is_edited = e_.value[row] == kNone;
        if (e_.value[row] != kNone) executables_[e_.graph[row]].work = work_of_graph(e_.value[row]);
        return;
      case Op::GraphLaunch:
        return launch_graph(row);
      default:
        return;
    }
  }

  TrackId track_of(Row row) { return clocks_.track_of(e_.stream[row], e_.device[row]); }

  void unknown_call(Row row) {
    if (!e_.has(row, flag::Truncated)) return;
    e_.stream[row] != kNone&& is_captured(row) ? hazards_.unknown_in_capture(capture_[row], row)
                                               : hazards_.unknown_sync(row);
  }

  void on_return(Row row, const Point& learned, BlockId released = kNone) {
    if (!e_.succeeded(row)) return;
    Return& added = returns_.emplace_back();
    added.time = e_.time[row] + e_.duration[row], added.row = row, added.released = released, added.learned = learned;
    if (returns_.size() > 1) std::push_heap(returns_.begin(), returns_.end());
  }

  void return_until(int64_t time) {
    for (; !returns_.empty() && returns_.front().time <= time; returns_.pop_back()) {
      std::pop_heap(returns_.begin(), returns_.end());
      const Return& done = returns_.back();
      done.released == kNone ? clocks_.host_learns(done.learned, done.row) : release(done.released, done.row);
    }
  }

  // Work ------------------------------------------------------------------------------------------------------------

  void work(Row row) {
    const TrackId track = track_of(row);
    const bool captured = is_captured(row);
    const Blocks blocks = captured ? Blocks::No : blocking(row);
    const bool is_barrier = !captured && e_.has(row, flag::Peer) && !e_.has(row, flag::Async);
    if (blocks == Blocks::Before && e_.succeeded(row)) {
      clocks_.host_learns(clocks_.next_on(track), row);
    }
    const Point all = is_barrier ? clocks_.everything(kNone) : Point{};
    const Point& at = clocks_.act(track, row, true);
    if (is_barrier) clocks_.wait(track, all), clocks_.barrier(kNone, at, row);
    for (int64_t index = first_access_; index < end_access_; ++index) {
      if (in_.accesses[index].basis != Basis::Replaced) hazards_.access(index, row, at);
    }
    if (has_several_devices_) note_peers(track);
    if (blocks == Blocks::Yes) on_return(row, at);
    if (blocks == Blocks::Weakly) {
      weak_stream_ = e_.stream[row];
      if (!promised_only_) on_return(row, at);
    }
  }

  void note_peers(TrackId track) {
    for (int64_t index = first_access_; index < end_access_; ++index) {
      const int16_t owner = e_.device[in_.blocks[in_.accesses[index].block].alloc];
      if (owner != clocks_.track(track).device) peers_[owner].insert(clocks_.track(track).device);
    }
  }

  // Whether the host waits for a copy or memset.
  Blocks blocking(Row row) const {
    const bool is_copy = e_.op[row] == Op::Copy;
    if (!is_copy && e_.op[row] != Op::Memset) return Blocks::No;
    const Memory to = e_.memory[row], from = is_copy ? e_.source_memory[row] : Memory::Device;
    if (is_host(to) && is_host(from)) return Blocks::Yes;
    if (e_.has(row, flag::Async)) return is_copy && to == Memory::Pageable ? Blocks::Weakly : Blocks::No;
    if (is_host(to) || is_page_locked(from) || e_.has(row, flag::Blocking)) return Blocks::Yes;
    if (to == Memory::Unknown || from == Memory::Unknown) return Blocks::Yes;
    if (to == Memory::Managed || from == Memory::Managed) return Blocks::Weakly;
    // From pageable memory it returns once the data is staged, so the write itself may still be to come.
    return from == Memory::Pageable ? Blocks::Before : Blocks::No;
  }

  // Blocks ----------------------------------------------------------------------------------------------------------

  void allocate(Row row) {
    const BlockId block = in_.target[row];
    // The waits that followed an older block's allocation are not in the trace.
    if (e_.stream[row] == kNone || e_.has(row, flag::Implicit)) return hazards_.allocate(block, row, {}, false);
    const TrackId track = track_of(row);
    const bool is_ordered = !is_captured(row) && !e_.pool[row] && e_.has(row, flag::Async);
    hazards_.allocate(block, row, is_ordered ? clocks_.act(track, row) : clocks_.next_on(track), is_ordered);
  }

  void free(Row row) {
    const BlockId block = in_.target[row];
    const bool is_captured_free = e_.stream[row] != kNone && is_captured(row);
    if (!e_.pool[row] && e_.has(row, flag::GraphPool)) return;  // a graph's node, which frees nothing yet
    if (!e_.pool[row] && e_.has(row, flag::Async)) {
      clocks_.act(track_of(row), row);
    } else if (!e_.pool[row] && !e_.has(row, flag::Virtual | flag::External) && !is_stream_ordered(block)) {
      wait_as_free_does(block, row);
    }
    if (block == kNone || in_.blocks[block].reclaim != row || !in_.blocks[block].freed_by_call) return;
    // A pool's own calls come inside its free, and may be what makes the block safe to reuse.
    if (is_captured_free) return hazards_.release(block, row, nullptr);
    const bool returns_next = row + 1 < e_.count && e_.time[row] + e_.duration[row] <= e_.time[row + 1];
    if (returns_next && returns_.empty() && e_.succeeded(row)) {
      release(block, row);  // it would leave the queue before anything else happened
    } else {
      on_return(row, {}, block);
    }
  }

  // cudaFree waits for the block's device, and for those that reach its memory. All of them reach the other kinds.
  void wait_as_free_does(BlockId block, Row row) {
    const Row alloc = block == kNone ? row : in_.blocks[block].alloc;
    if (!has_several_devices_ || e_.memory[alloc] != Memory::Device) {
      return clocks_.host_learns_everything(kNone, row);
    }
    clocks_.host_learns_everything(e_.device[alloc], row);
    for (int16_t peer : peers_[e_.device[alloc]]) clocks_.host_learns_everything(peer, row);
  }

  bool is_stream_ordered(BlockId block) const {
    return block != kNone && !in_.blocks[block].depth && e_.has(in_.blocks[block].alloc, flag::Async);
  }

  void release(BlockId block, Row row) {
    const Row alloc = in_.blocks[block].alloc;
    const int32_t stream = e_.stream[row] != kNone || !e_.pool[row] ? e_.stream[row] : e_.stream[alloc];
    const TrackId track = stream == kNone ? kNone : clocks_.track_of(stream, e_.device[row]);
    const Point at = track == kNone ? Point{} : clocks_.next_on(track);
    // A pinned pool has no stream, and may hold a block back by means of its own: only the next tenant tells.
    const bool is_unknown =
        track == kNone ? e_.pool[row] || e_.has(row, flag::External) : clocks_.track(track).capture != kNone;
    hazards_.release(block, row, is_unknown ? nullptr : &at);
  }

  // Events and values -----------------------------------------------------------------------------------------------

  void record(Row row) {
    Event& event = events_[e_.cuda_event[row]];
    if (e_.stream[row] == kNone) {
      event.point = clocks_.everything(e_.device[row]);
    } else if (!is_captured(row) || !e_.has(row, flag::External)) {
      event.point = clocks_.act(track_of(row), row);
    }
  }

  CaptureId capture_of(const Point& point) const {
    return point.own.track == kNone ? kNone : clocks_.track(point.own.track).capture;
  }

  void wait(Row row) {
    const Event& event = events_[e_.cuda_event[row]];
    if (e_.stream[row] == kNone) return clocks_.barrier(e_.device[row], event.point, row);
    const CaptureId from = e_.has(row, flag::External) ? kNone : capture_of(event.point);
    // Waiting for a captured event draws the stream into that capture.
    if (from != kNone && !has_ended_[from] && clocks_.track(track_of(row)).capture == kNone) {
      clocks_.begin_capture(e_.stream[row], e_.device[row], from);
    }
    const TrackId track = track_of(row);
    if (const CaptureId into = clocks_.track(track).capture; into != kNone) {
      capture_[row] = into;
      if (from != into) return works_[into].waits.push_back(e_.cuda_event[row]);
    } else if (capture_of(event.point) != kNone) {
      return;
    }
    const Stamp stamp = clocks_.act(track, row).own;
    clocks_.wait(track, event.point);
    if (event.is_foreign && clocks_.track(track).capture == kNone) hazards_.unknown_wait(stamp);
  }

  struct Written {
    int64_t value;
    Point point;
  };

  // The write that lets this wait go on, or null. Captured writes count only within their capture.
  const Written* write_for(Row wait, CaptureId capture) const {
    const auto found = written_.find({capture, e_.address[wait]});
    if (found == written_.end()) return nullptr;
    const int unused = e_.size[wait] == 4 ? 32 : 0;
    const uint64_t held = uint64_t(found->second.value) << unused, wanted = uint64_t(e_.value[wait]) << unused;
    const bool by_comparison[] = {int64_t(held - wanted) >= 0, held == wanted, (held & wanted) != 0,
                                  ~(held | wanted) >> unused != 0};
    return by_comparison[e_.source[wait] & 3] ? &found->second : nullptr;
  }

  void value(Row row) {
    const TrackId track = track_of(row);
    const CaptureId into = clocks_.track(track).capture;
    if (into != kNone) capture(row, into);
    if (apply_value(row, track, clocks_.act(track, row), into)) return;
    into == kNone ? hazards_.unknown_wait(clocks_.track(track).now.own) : hazards_.unknown_in_capture(into, row);
  }

  // False for a wait that no write is known to end.
  bool apply_value(Row row, TrackId track, const Point& at, CaptureId capture) {
    if (e_.op[row] == Op::WriteValue) return written_[{capture, e_.address[row]}] = {e_.value[row], at}, true;
    const Written* write = write_for(row, capture);
    if (write) clocks_.wait(track, write->point);
    return write;
  }

  // Graphs ----------------------------------------------------------------------------------------------------------

  // If the row's stream is being captured, adds the row to that capture.
  bool is_captured(Row row) {
    if (!clocks_.is_capturing()) return false;
    const CaptureId into = clocks_.track(track_of(row)).capture;
    if (into != kNone && capture_[row] == kNone) capture(row, into);
    return into != kNone;
  }

  void capture(Row row, CaptureId into) {
    capture_[row] = into;
    Work& work = works_[into];
    for (int64_t index = first_access_; index < end_access_; ++index) {
      if (in_.accesses[index].basis <= Basis::Replaced) work.accesses.push_back(index);
    }
    work.calls_host |= e_.op[row] == Op::HostFunction;
    if (e_.op[row] == Op::WriteValue || (e_.op[row] == Op::WaitValue && !write_for(row, into)))
      work.values.push_back(row);
    if (e_.op[row] == Op::StreamWait) work.waits.push_back(e_.cuda_event[row]);
    if (e_.op[row] == Op::EventRecord && e_.has(row, flag::External)) work.records.push_back(e_.cuda_event[row]);
  }

  void end_capture(Row row) {
    const CaptureId ended = capture_[row] = clocks_.track(track_of(row)).capture;
    if (ended == kNone) return;
    has_ended_[ended] = true;
    hazards_.end_capture(ended);
    clocks_.end_capture(ended);
    if (e_.graph[row] != kNone) graphs_[e_.graph[row]] = ended;
  }

  CaptureId work_of_graph(int64_t graph) {
    const auto [entry, is_new] = graphs_.try_emplace(graph, works_.size());
    if (is_new) works_.emplace_back();
    return entry->second;
  }

  void launch_graph(Row row) {
    Executable& executable = executables_[e_.graph[row]];
    if (is_captured(row)) return;  // a graph inside a graph is not followed
    static const Work unknown;
    const Work& work = executable.work == kNone ? unknown : works_[executable.work];
    const TrackId track = track_of(row);
    const Point& at = clocks_.act(track, row, true);
    clocks_.wait(track, executable.last_launch);
    for (int32_t event : work.waits) {
      if (capture_of(events_[event].point) == kNone) clocks_.wait(track, events_[event].point);
    }
    for (Row value : work.values) {
      if (e_.op[value] == Op::WaitValue && !apply_value(value, track, at, kNone)) hazards_.unknown_wait(at.own);
    }
    for (size_t i = 0; !executable.is_edited && i < work.accesses.size(); ++i) {
      const Access& access = in_.accesses[work.accesses[i]];
      if (access.basis == Basis::Replaced && first_access_ < end_access_) continue;  // this launch was watched
      const Row freed = in_.blocks[access.block].free;
      if (freed == kNone || freed > row) hazards_.access(work.accesses[i], row, at);
    }
    for (int64_t index = first_access_; index < end_access_; ++index) hazards_.access(index, row, at);
    for (int32_t event : work.records) events_[event].point = at;
    for (Row value : work.values) {
      if (e_.op[value] == Op::WriteValue) apply_value(value, track, at, kNone);
    }
    executable.last_launch = at;
    if (work.calls_host) clocks_.host_learns(at, row);
    if (!executable.is_edited) capture_[row] = executable.work;
  }

  struct Event {
    Point point;
    bool is_foreign = false;  // another process may record it
  };

  const bool promised_only_;
  OrderInputs in_{};
  const Columns& e_ = in_.events;
  CaptureId* capture_ = nullptr;
  StreamClocks clocks_{in_};
  Hazards hazards_{in_, clocks_};
  std::optional<int32_t> weak_stream_;  // of the last event, if that was a copy that blocks weakly
  int64_t first_access_ = 0, end_access_ = 0;
  std::vector<Return> returns_;  // a heap
  std::unordered_map<int32_t, Event> events_;
  std::map<std::pair<CaptureId, uint64_t>, Written> written_;
  bool has_several_devices_ = false;
  std::map<int16_t, std::set<int16_t>> peers_;  // for each device, the others that have used its memory
  std::vector<Work> works_;
  std::unordered_map<CaptureId, bool> has_ended_;
  std::unordered_map<int64_t, CaptureId> graphs_;
  std::unordered_map<int32_t, Executable> executables_;
};

}  // namespace

ALLOTRACE_EXPORT void* allotrace_order_new(bool promised_only) { return new (std::nothrow) OrderPass(promised_only); }
ALLOTRACE_EXPORT void allotrace_order_delete(void* pass) { delete static_cast<OrderPass*>(pass); }

ALLOTRACE_EXPORT int allotrace_order(void* state, const Columns* events, const View<int64_t>* numbers,
                                     const View<Block>* blocks, const View<Handover>* handovers,
                                     const View<Extent>* extents, const View<BlockId>* target,
                                     const View<Access>* accesses, const View<Strides>* strides,
                                     const View<Pair>* carried, const View<OrderWindow>* window, Outputs* outputs) {
  const auto work = [&] {
    if (!state) throw std::bad_alloc();
    OrderPass& pass = *static_cast<OrderPass*>(state);
    Row* done = output<Row>(outputs, events->count);
    // Most traces have no graph, and then no memory is spent on saying so.
    bool has_graphs = pass.has_graphs();
    for (Row row = 0; row < events->count; ++row) {
      has_graphs |=
          (events->graph[row] != kNone) | (events->op[row] >= Op::CaptureBegin && events->op[row] <= Op::GraphLaunch);
    }
    CaptureId* capture = output<CaptureId>(outputs, has_graphs ? events->count : 0);
    std::fill_n(done, events->count, kNone);
    std::fill_n(capture, has_graphs ? events->count : 0, kNone);
    pass.run({*events, *numbers, *blocks, *handovers, *extents, *target, *accesses, *strides, done}, *carried,
             (*window)[0], capture);
    output(outputs, pass.pairs());
    *output<int64_t>(outputs, 1) = pass.weak_waits;
    ListedReferences references;
    if (!(*window)[0].is_last) pass.visit(references);
    for (std::vector<int32_t>& list : references.lists) output(outputs, list);
  };
  return guarded(outputs, work, events, numbers, blocks, handovers, extents, target, accesses, strides, carried,
                 window);
}

ALLOTRACE_EXPORT int allotrace_order_move(void* state, const View<Row>* rows, const View<BlockId>* blocks,
                                          const View<int32_t>* accesses, const View<int32_t>* pairs) {
  const View<int32_t>* const kept[] = {rows, blocks, accesses, pairs};
  MovedReferences references(kept);
  return guarded(nullptr, [&] { static_cast<OrderPass*>(state)->visit(references); }, rows, blocks, accesses, pairs);
}

}  // namespace allotrace
