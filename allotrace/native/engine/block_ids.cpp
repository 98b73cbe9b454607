// Block ids for the trace file, and symbol names for its stacks.
#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>

#include "hashed.hpp"
#include "tables.hpp"

namespace allotrace {

// The file's column has 32 bits, so ids begin again. No analysis rests on them.
constexpr BlockId kBlockIds = INT32_MAX - 1;

struct Numbering {
  BlockId next = 0;
  // For each pool, the last block at each address. It is kept after its free, which a reclaim or a second free names.
  std::map<int16_t, Hashed<BlockId>> last;
};

ALLOTRACE_EXPORT Numbering* allotrace_numbering_new() { return new Numbering; }
ALLOTRACE_EXPORT void allotrace_numbering_delete(Numbering* numbering) { delete numbering; }

ALLOTRACE_EXPORT int allotrace_numbering_fill(Numbering* numbering, const Columns* columns) {
  const auto work = [&, &e = *columns] {
    BlockId* const block = const_cast<BlockId*>(e.block);  // the one column that is an output
    for (Row row = 0; row < e.count; ++row) {
      block[row] = kNone;
      if (e.op[row] == Op::Alloc && e.succeeded(row)) {
        block[row] = std::exchange(numbering->next, (numbering->next + 1) % kBlockIds);
        if (e.address[row]) numbering->last[e.pool[row]][e.address[row]] = block[row];
      } else if (e.op[row] == Op::Free || e.op[row] == Op::Reclaim) {
        if (const BlockId* found = numbering->last[e.pool[row]].find(e.address[row])) block[row] = *found;
      }
    }
  };
  return guarded(nullptr, work, columns);
}

ALLOTRACE_EXPORT int allotrace_demangle(const char* symbol, char* buffer, int size) {
  char* name = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  if (!name) return 0;
  std::snprintf(buffer, size, "%s", name);
  std::free(name);
  return 1;
}

}  // namespace allotrace
