// An ordered table. The models' tables are mostly short, and an array is then several times as fast as std::map.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace allotrace::models {

// Entries are ordered by their `key()`, which may be changed in place if that keeps the order. They lie in short
// arrays, so that a long table stays quick too. Inserting or erasing makes every Place invalid.
template <class Entry>
class Sorted {
  using Leaf = std::vector<Entry>;  // only a sole leaf is ever empty
  using Key = decltype(std::declval<Entry>().key());
  static constexpr size_t kLeafSize = 64, kCounted = 8;

 public:
  struct Place {
    Leaf *leaf, *last_leaf;
    Entry* entry;

    Entry& operator*() const { return *entry; }
    Entry* operator->() const { return entry; }
    bool operator==(const Place& other) const { return entry == other.entry && leaf == other.leaf; }
    bool operator!=(const Place& other) const { return !(*this == other); }
    Place& operator++() {
      if (++entry == end_of(*leaf) && leaf != last_leaf) entry = (++leaf)->data();
      return *this;
    }
    Place next() const { return ++Place(*this); }
    Place previous() const {
      return entry == leaf->data() ? Place{leaf - 1, last_leaf, &leaf[-1].back()} : Place{leaf, last_leaf, entry - 1};
    }
  };

  size_t size() const { return size_; }
  Place begin() const { return {&leaves_.front(), &leaves_.back(), leaves_.front().data()}; }
  Place end() const { return {&leaves_.back(), &leaves_.back(), end_of(leaves_.back())}; }

  // Quicker than stepping a Place along.
  template <class Visit>
  void each(Visit visit) const {
    for (Leaf& leaf : leaves_) {
      for (Entry& entry : leaf) visit(entry);
    }
  }

  Place lower_bound(Key key) const {
    Leaf* leaf = first_not(leaves_.data(), leaves_.size() - 1, [&](Leaf& some) { return some.back().key() < key; });
    return {leaf, &leaves_.back(),
            first_not(leaf->data(), leaf->size(), [&](Entry& some) { return some.key() < key; })};
  }

  Place at(size_t rank) const {
    Leaf* leaf = leaves_.data();
    while (rank >= leaf->size()) rank -= leaf++->size();
    return {leaf, &leaves_.back(), leaf->data() + rank};
  }

  Place find(Key key) const {
    const Place place = lower_bound(key);
    return place != end() && place->key() == key ? place : end();
  }

  void insert(const Entry& entry) { insert(lower_bound(entry.key()), entry); }

  void insert(Place before, const Entry& entry) {
    Leaf& leaf = *before.leaf;
    leaf.insert(leaf.begin() + (before.entry - leaf.data()), entry);
    ++size_;
    if (leaf.size() > kLeafSize) split(leaf);
  }

  void erase(Place place) {
    Leaf& leaf = *place.leaf;
    leaf.erase(leaf.begin() + (place.entry - leaf.data()));
    if (--size_ && leaf.empty()) leaves_.erase(leaves_.begin() + (&leaf - leaves_.data()));
  }

  // False if there is none.
  bool erase(Key key) {
    const Place place = find(key);
    if (place == end()) return false;
    erase(place);
    return true;
  }

 private:
  static Entry* end_of(Leaf& leaf) { return leaf.data() + leaf.size(); }

  // std::partition_point without its branches, which the processor cannot predict. The last few items are counted,
  // since those tests need not wait for each other.
  template <class Item, class Test>
  static Item* first_not(Item* items, size_t count, Test is_before) {
    for (; count > kCounted; count -= count / 2) items += count / 2 & -size_t(is_before(items[count / 2 - 1]));
    size_t before = 0;
    for (size_t index = 0; index < count; ++index) before += is_before(items[index]);
    return items + before;
  }

  void split(Leaf& leaf) {
    Leaf upper(leaf.begin() + kLeafSize / 2, leaf.end());
    leaf.resize(kLeafSize / 2);
    leaves_.insert(leaves_.begin() + (&leaf - leaves_.data()) + 1, std::move(upper));
  }

  mutable std::vector<Leaf> leaves_ = std::vector<Leaf>(1);
  size_t size_ = 0;
};

}  // namespace allotrace::models
