// Written by tools/generate_native.py. The Python declarations explain each name.
#pragma once

#include "generated/schema.hpp"

namespace allotrace {

constexpr size_t kSlotBytes = 96;

constexpr size_t kChunkSlots = 8192;

constexpr size_t kGapChunks = 16;

constexpr uint32_t kCompactedVersion = 2;

enum class SlotType : uint8_t {
  Empty = 0,
  Header = 1,
  Event = 2,
  Pointers = 3,
  Shape = 4,
  Text = 5,
  Frame = 6,
  NoisySlot = 7,
  SideRecord = 8,
  Amendment = 9,
};

enum class LockByte : uint8_t {
  SizeCap = 0,
  Writer = 1,
  Compactor = 2,
};

struct Cut {
  static constexpr uint64_t kLayout = 2599215130;
  uint32_t kept = {};
  uint32_t chunk = {};
};
static_assert(sizeof(Cut) == 8);
static_assert(offsetof(Cut, kept) == 0);
static_assert(offsetof(Cut, chunk) == 4);

struct PointerWord {
  static constexpr uint64_t kLayout = 4246428236;
  uint64_t address = {};
  uint16_t offset = {};
  uint16_t parameter = {};
  uint16_t parameter_size = {};
  Memory memory = Memory::Unknown;
  uint8_t flags = {};
};
static_assert(sizeof(PointerWord) == 16);
static_assert(offsetof(PointerWord, address) == 0);
static_assert(offsetof(PointerWord, offset) == 8);
static_assert(offsetof(PointerWord, parameter) == 10);
static_assert(offsetof(PointerWord, parameter_size) == 12);
static_assert(offsetof(PointerWord, memory) == 14);
static_assert(offsetof(PointerWord, flags) == 15);

struct Shape {
  static constexpr uint64_t kLayout = 432592859;
  int64_t width = {};
  int64_t height = {};
  int64_t depth = {};
  int64_t pitch = {};
  int64_t slice = {};
  int64_t source_pitch = {};
  int64_t source_slice = {};
};
static_assert(sizeof(Shape) == 56);
static_assert(offsetof(Shape, width) == 0);
static_assert(offsetof(Shape, height) == 8);
static_assert(offsetof(Shape, depth) == 16);
static_assert(offsetof(Shape, pitch) == 24);
static_assert(offsetof(Shape, slice) == 32);
static_assert(offsetof(Shape, source_pitch) == 40);
static_assert(offsetof(Shape, source_slice) == 48);

struct HeaderSlot {
  static constexpr uint64_t kLayout = 254267665;
  static constexpr size_t kCapacity = 11;
  SlotType type = SlotType::Header;
  char magic[11] = "allotrace\n";
  uint32_t version = 1;
  int64_t started = {};
  int32_t sealed = {};
  int32_t error = {};
  int64_t lost = {};
  int64_t cap = {};
  alignas(8) Cut cut = {};
  int64_t before_cut = {};
  int64_t settled = {};
  int64_t compacted = {};
  uint32_t asked = {};
  uint32_t answered = {};
};
static_assert(sizeof(HeaderSlot) == 88);
static_assert(offsetof(HeaderSlot, type) == 0);
static_assert(offsetof(HeaderSlot, magic) == 1);
static_assert(offsetof(HeaderSlot, version) == 12);
static_assert(offsetof(HeaderSlot, started) == 16);
static_assert(offsetof(HeaderSlot, sealed) == 24);
static_assert(offsetof(HeaderSlot, error) == 28);
static_assert(offsetof(HeaderSlot, lost) == 32);
static_assert(offsetof(HeaderSlot, cap) == 40);
static_assert(offsetof(HeaderSlot, cut) == 48);
static_assert(offsetof(HeaderSlot, before_cut) == 56);
static_assert(offsetof(HeaderSlot, settled) == 64);
static_assert(offsetof(HeaderSlot, compacted) == 72);
static_assert(offsetof(HeaderSlot, asked) == 80);
static_assert(offsetof(HeaderSlot, answered) == 84);

struct EventSlot {
  static constexpr uint64_t kLayout = 2182528752;
  SlotType type = SlotType::Event;
  Op op = Op::Call;
  Memory memory = Memory::Unknown;
  Memory source_memory = Memory::Unknown;
  int16_t device = {};
  int16_t result = -1;
  int64_t time = {};
  int64_t duration = {};
  int32_t name = {};
  int32_t label = {};
  int32_t thread = {};
  int32_t stream = -1;
  int32_t cuda_event = -1;
  int32_t graph = -1;
  int32_t stack = -1;
  int32_t origin = -1;
  uint32_t flags = {};
  int16_t pool = {};
  int16_t within = {};
  uint64_t address = {};
  uint64_t size = {};
  uint64_t source = {};
  int64_t value = {};
};
static_assert(sizeof(EventSlot) == 96);
static_assert(offsetof(EventSlot, type) == 0);
static_assert(offsetof(EventSlot, op) == 1);
static_assert(offsetof(EventSlot, memory) == 2);
static_assert(offsetof(EventSlot, source_memory) == 3);
static_assert(offsetof(EventSlot, device) == 4);
static_assert(offsetof(EventSlot, result) == 6);
static_assert(offsetof(EventSlot, time) == 8);
static_assert(offsetof(EventSlot, duration) == 16);
static_assert(offsetof(EventSlot, name) == 24);
static_assert(offsetof(EventSlot, label) == 28);
static_assert(offsetof(EventSlot, thread) == 32);
static_assert(offsetof(EventSlot, stream) == 36);
static_assert(offsetof(EventSlot, cuda_event) == 40);
static_assert(offsetof(EventSlot, graph) == 44);
static_assert(offsetof(EventSlot, stack) == 48);
static_assert(offsetof(EventSlot, origin) == 52);
static_assert(offsetof(EventSlot, flags) == 56);
static_assert(offsetof(EventSlot, pool) == 60);
static_assert(offsetof(EventSlot, within) == 62);
static_assert(offsetof(EventSlot, address) == 64);
static_assert(offsetof(EventSlot, size) == 72);
static_assert(offsetof(EventSlot, source) == 80);
static_assert(offsetof(EventSlot, value) == 88);

struct PointersSlot {
  static constexpr uint64_t kLayout = 3562964837;
  static constexpr size_t kCapacity = 5;
  SlotType type = SlotType::Pointers;
  uint8_t count = {};
  uint32_t back = {};
  PointerWord words[5] = {};
};
static_assert(sizeof(PointersSlot) == 88);
static_assert(offsetof(PointersSlot, type) == 0);
static_assert(offsetof(PointersSlot, count) == 1);
static_assert(offsetof(PointersSlot, back) == 4);
static_assert(offsetof(PointersSlot, words) == 8);

struct ShapeSlot {
  static constexpr uint64_t kLayout = 4141093717;
  SlotType type = SlotType::Shape;
  uint32_t back = {};
  Shape shape = {};
};
static_assert(sizeof(ShapeSlot) == 64);
static_assert(offsetof(ShapeSlot, type) == 0);
static_assert(offsetof(ShapeSlot, back) == 4);
static_assert(offsetof(ShapeSlot, shape) == 8);

struct TextSlot {
  static constexpr uint64_t kLayout = 192861582;
  static constexpr size_t kCapacity = 88;
  SlotType type = SlotType::Text;
  uint8_t length = {};
  bool is_note = {};
  int32_t id = {};
  char text[88] = {};
};
static_assert(sizeof(TextSlot) == 96);
static_assert(offsetof(TextSlot, type) == 0);
static_assert(offsetof(TextSlot, length) == 1);
static_assert(offsetof(TextSlot, is_note) == 2);
static_assert(offsetof(TextSlot, id) == 4);
static_assert(offsetof(TextSlot, text) == 8);

struct FrameSlot {
  static constexpr uint64_t kLayout = 2342335317;
  SlotType type = SlotType::Frame;
  bool is_native = {};
  int32_t id = {};
  int32_t parent = -1;
  int32_t file = {};
  int32_t function = {};
  int64_t line = {};
};
static_assert(sizeof(FrameSlot) == 32);
static_assert(offsetof(FrameSlot, type) == 0);
static_assert(offsetof(FrameSlot, is_native) == 1);
static_assert(offsetof(FrameSlot, id) == 4);
static_assert(offsetof(FrameSlot, parent) == 8);
static_assert(offsetof(FrameSlot, file) == 12);
static_assert(offsetof(FrameSlot, function) == 16);
static_assert(offsetof(FrameSlot, line) == 24);

struct NoisySlotSlot {
  static constexpr uint64_t kLayout = 2516444721;
  SlotType type = SlotType::NoisySlot;
  int32_t label = {};
  int32_t parameter = {};
  int32_t offset = {};
};
static_assert(sizeof(NoisySlotSlot) == 16);
static_assert(offsetof(NoisySlotSlot, type) == 0);
static_assert(offsetof(NoisySlotSlot, label) == 4);
static_assert(offsetof(NoisySlotSlot, parameter) == 8);
static_assert(offsetof(NoisySlotSlot, offset) == 12);

struct SideRecordSlot {
  static constexpr uint64_t kLayout = 1642456820;
  static constexpr size_t kCapacity = 80;
  SlotType type = SlotType::SideRecord;
  uint8_t length = {};
  uint8_t texts = {};
  bool is_exact = {};
  int32_t table = {};
  int64_t time = {};
  uint8_t record[80] = {};
};
static_assert(sizeof(SideRecordSlot) == 96);
static_assert(offsetof(SideRecordSlot, type) == 0);
static_assert(offsetof(SideRecordSlot, length) == 1);
static_assert(offsetof(SideRecordSlot, texts) == 2);
static_assert(offsetof(SideRecordSlot, is_exact) == 3);
static_assert(offsetof(SideRecordSlot, table) == 4);
static_assert(offsetof(SideRecordSlot, time) == 8);
static_assert(offsetof(SideRecordSlot, record) == 16);

struct AmendmentSlot {
  static constexpr uint64_t kLayout = 4209614225;
  SlotType type = SlotType::Amendment;
  bool is_erased = {};
  int16_t result = {};
  uint32_t cleared_flags = {};
  int64_t time = {};
  int64_t duration = {};
};
static_assert(sizeof(AmendmentSlot) == 24);
static_assert(offsetof(AmendmentSlot, type) == 0);
static_assert(offsetof(AmendmentSlot, is_erased) == 1);
static_assert(offsetof(AmendmentSlot, result) == 2);
static_assert(offsetof(AmendmentSlot, cleared_flags) == 4);
static_assert(offsetof(AmendmentSlot, time) == 8);
static_assert(offsetof(AmendmentSlot, duration) == 16);

struct __attribute__((packed)) PoolLimitsRecord {
  static constexpr uint64_t kLayout = 1885657694;
  Row row = -1;
  int64_t max_bytes = -1;
  int64_t upstream_bytes = -1;
  int64_t live_bytes = -1;
};
static_assert(sizeof(PoolLimitsRecord) == 28);
static_assert(offsetof(PoolLimitsRecord, row) == 0);
static_assert(offsetof(PoolLimitsRecord, max_bytes) == 4);
static_assert(offsetof(PoolLimitsRecord, upstream_bytes) == 12);
static_assert(offsetof(PoolLimitsRecord, live_bytes) == 20);

struct __attribute__((packed)) DeviceMemoryRecord {
  static constexpr uint64_t kLayout = 2757024256;
  Row row = -1;
  int64_t free_bytes = {};
};
static_assert(sizeof(DeviceMemoryRecord) == 12);
static_assert(offsetof(DeviceMemoryRecord, row) == 0);
static_assert(offsetof(DeviceMemoryRecord, free_bytes) == 4);

struct __attribute__((packed)) SegmentsRecord {
  static constexpr uint64_t kLayout = 954378739;
  Row row = -1;
  uint64_t stream_handle = {};
  bool is_small = {};
};
static_assert(sizeof(SegmentsRecord) == 13);
static_assert(offsetof(SegmentsRecord, row) == 0);
static_assert(offsetof(SegmentsRecord, stream_handle) == 4);
static_assert(offsetof(SegmentsRecord, is_small) == 12);

struct __attribute__((packed)) ReportedReservesRecord {
  static constexpr uint64_t kLayout = 1533046531;
  Row row = -1;
  int64_t bytes = {};
  int16_t device = {};
};
static_assert(sizeof(ReportedReservesRecord) == 14);
static_assert(offsetof(ReportedReservesRecord, row) == 0);
static_assert(offsetof(ReportedReservesRecord, bytes) == 4);
static_assert(offsetof(ReportedReservesRecord, device) == 12);

struct __attribute__((packed)) TensorsRecord {
  static constexpr uint64_t kLayout = 2191815055;
  Row row = -1;
  TextId shape = {};
  int32_t module = {};
  int64_t sequence = {};
  int64_t node = -1;
  uint8_t flags = {};
};
static_assert(sizeof(TensorsRecord) == 29);
static_assert(offsetof(TensorsRecord, row) == 0);
static_assert(offsetof(TensorsRecord, shape) == 4);
static_assert(offsetof(TensorsRecord, module) == 8);
static_assert(offsetof(TensorsRecord, sequence) == 12);
static_assert(offsetof(TensorsRecord, node) == 20);
static_assert(offsetof(TensorsRecord, flags) == 28);

struct __attribute__((packed)) SavedRecord {
  static constexpr uint64_t kLayout = 2519763855;
  Row row = -1;
  uint64_t address = {};
  int64_t sequence = {};
};
static_assert(sizeof(SavedRecord) == 20);
static_assert(offsetof(SavedRecord, row) == 0);
static_assert(offsetof(SavedRecord, address) == 4);
static_assert(offsetof(SavedRecord, sequence) == 12);

struct __attribute__((packed)) ModulesRecord {
  static constexpr uint64_t kLayout = 4091495008;
  Row row = -1;
  TextId name = {};
  int32_t module = {};
};
static_assert(sizeof(ModulesRecord) == 12);
static_assert(offsetof(ModulesRecord, row) == 0);
static_assert(offsetof(ModulesRecord, name) == 4);
static_assert(offsetof(ModulesRecord, module) == 8);

struct __attribute__((packed)) RolesRecord {
  static constexpr uint64_t kLayout = 4252203225;
  Row row = -1;
  TextId role = {};
  uint64_t address = {};
  int32_t module = {};
};
static_assert(sizeof(RolesRecord) == 20);
static_assert(offsetof(RolesRecord, row) == 0);
static_assert(offsetof(RolesRecord, role) == 4);
static_assert(offsetof(RolesRecord, address) == 8);
static_assert(offsetof(RolesRecord, module) == 16);

struct __attribute__((packed)) WalksRecord {
  static constexpr uint64_t kLayout = 1766611731;
  Row row = -1;
  TextId reason = {};
  int32_t walk = {};
  bool is_whole = {};
};
static_assert(sizeof(WalksRecord) == 13);
static_assert(offsetof(WalksRecord, row) == 0);
static_assert(offsetof(WalksRecord, reason) == 4);
static_assert(offsetof(WalksRecord, walk) == 8);
static_assert(offsetof(WalksRecord, is_whole) == 12);

struct __attribute__((packed)) HoldersRecord {
  static constexpr uint64_t kLayout = 2448058058;
  Row row = -1;
  TextId path = {};
  TextId cycle = {};
  TextId shape = {};
  uint64_t address = {};
  int32_t walk = {};
  int64_t first_node = {};
  int64_t last_node = {};
};
static_assert(sizeof(HoldersRecord) == 44);
static_assert(offsetof(HoldersRecord, row) == 0);
static_assert(offsetof(HoldersRecord, path) == 4);
static_assert(offsetof(HoldersRecord, cycle) == 8);
static_assert(offsetof(HoldersRecord, shape) == 12);
static_assert(offsetof(HoldersRecord, address) == 16);
static_assert(offsetof(HoldersRecord, walk) == 24);
static_assert(offsetof(HoldersRecord, first_node) == 28);
static_assert(offsetof(HoldersRecord, last_node) == 36);

struct __attribute__((packed)) CollectedRecord {
  static constexpr uint64_t kLayout = 3023159716;
  Row row = -1;
  uint8_t generation = {};
};
static_assert(sizeof(CollectedRecord) == 5);
static_assert(offsetof(CollectedRecord, row) == 0);
static_assert(offsetof(CollectedRecord, generation) == 4);

struct __attribute__((packed)) HandleNamesRecord {
  static constexpr uint64_t kLayout = 1260830765;
  Row row = -1;
  TextId name = {};
  uint64_t handle = {};
  bool is_event = {};
};
static_assert(sizeof(HandleNamesRecord) == 17);
static_assert(offsetof(HandleNamesRecord, row) == 0);
static_assert(offsetof(HandleNamesRecord, name) == 4);
static_assert(offsetof(HandleNamesRecord, handle) == 8);
static_assert(offsetof(HandleNamesRecord, is_event) == 16);

struct __attribute__((packed)) DomainsRecord {
  static constexpr uint64_t kLayout = 179612011;
  Row row = -1;
  TextId name = {};
};
static_assert(sizeof(DomainsRecord) == 8);
static_assert(offsetof(DomainsRecord, row) == 0);
static_assert(offsetof(DomainsRecord, name) == 4);

struct __attribute__((packed)) WatchesRecord {
  static constexpr uint64_t kLayout = 3534614708;
  Row row = -1;
  int64_t launch_time = {};
  uint8_t flags = {};
};
static_assert(sizeof(WatchesRecord) == 13);
static_assert(offsetof(WatchesRecord, row) == 0);
static_assert(offsetof(WatchesRecord, launch_time) == 4);
static_assert(offsetof(WatchesRecord, flags) == 12);

struct __attribute__((packed)) FootprintsRecord {
  static constexpr uint64_t kLayout = 335535987;
  Row row = -1;
  TextId file = {};
  int32_t line = {};
  int64_t launch_time = {};
  uint64_t block = {};
  uint64_t start = {};
  uint64_t end = {};
  uint32_t width = {};
  uint32_t pitch = {};
  uint16_t flags = {};
  uint64_t address = {};
  uint8_t size = {};
  uint32_t pc = {};
  uint32_t cta_x = {};
  uint16_t cta_y = {};
  uint16_t cta_z = {};
  uint16_t thread_x = {};
  uint16_t thread_y = {};
  uint8_t thread_z = {};
};
static_assert(sizeof(FootprintsRecord) == 80);
static_assert(offsetof(FootprintsRecord, row) == 0);
static_assert(offsetof(FootprintsRecord, file) == 4);
static_assert(offsetof(FootprintsRecord, line) == 8);
static_assert(offsetof(FootprintsRecord, launch_time) == 12);
static_assert(offsetof(FootprintsRecord, block) == 20);
static_assert(offsetof(FootprintsRecord, start) == 28);
static_assert(offsetof(FootprintsRecord, end) == 36);
static_assert(offsetof(FootprintsRecord, width) == 44);
static_assert(offsetof(FootprintsRecord, pitch) == 48);
static_assert(offsetof(FootprintsRecord, flags) == 52);
static_assert(offsetof(FootprintsRecord, address) == 54);
static_assert(offsetof(FootprintsRecord, size) == 62);
static_assert(offsetof(FootprintsRecord, pc) == 63);
static_assert(offsetof(FootprintsRecord, cta_x) == 67);
static_assert(offsetof(FootprintsRecord, cta_y) == 71);
static_assert(offsetof(FootprintsRecord, cta_z) == 73);
static_assert(offsetof(FootprintsRecord, thread_x) == 75);
static_assert(offsetof(FootprintsRecord, thread_y) == 77);
static_assert(offsetof(FootprintsRecord, thread_z) == 79);

}  // namespace allotrace
