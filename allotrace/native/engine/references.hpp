// A long trace is analysed a window at a time. What the order pass keeps between two windows refers to the first
// one's tables, so it lists those references, and then has them moved to the next one's.
#pragma once

#include <algorithm>

#include "tables.hpp"

namespace allotrace {

enum class Referred { Row, Block, Access, Pair, Count };

class References {
 public:
  virtual ~References() = default;
  virtual void visit(Referred table, int32_t& index) = 0;

  void row(Row& index) { visit(Referred::Row, index); }
  void block(BlockId& index) { visit(Referred::Block, index); }
  void access(int32_t& index) { visit(Referred::Access, index); }
  void pair(int32_t& index) { visit(Referred::Pair, index); }
};

class ListedReferences : public References {
 public:
  void visit(Referred table, int32_t& index) override {
    if (index != kNone) lists[int(table)].push_back(index);
  }

  std::vector<int32_t> lists[int(Referred::Count)];
};

class MovedReferences : public References {
 public:
  // For each table, the old indices that are kept, which rise. An entry's new index is its place among them.
  explicit MovedReferences(const View<int32_t>* const* kept) : kept_(kept) {}

  void visit(Referred table, int32_t& index) override {
    if (index == kNone) return;
    const View<int32_t>& kept = *kept_[int(table)];
    const int32_t* found = std::lower_bound(kept.begin(), kept.end(), index);
    if (found == kept.end() || *found != index) throw std::logic_error("a reference was dropped");
    index = found - kept.begin();
  }

 private:
  const View<int32_t>* const* kept_;
};

}  // namespace allotrace
