// The texts and frames that a size cap has kept, and which of them can go.
//
// Ids come in generations. When one ends the recorder forgets every id, and defines anew what it uses again. So once
// the cut has passed a generation, its definitions are needed only by the events that were kept.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "records.hpp"

namespace allotrace {

class Definitions {
 public:
  // Takes note of a slot of the chunk that is being dropped.
  void declare(const Slot& slot);
  int32_t highest_id() const { return highest_id_; }

  // The kept slots of the definition that `slot` is part of. Null if it is part of none, or that has been removed.
  std::vector<uint32_t>* kept_slots(const Slot& slot);

  // Adds the ids that a slot of any type refers to.
  static void add_references(const Slot& slot, std::vector<int32_t>& ids);

  // Removes the definitions below `first_current` that nothing later and none of `used` leads to. Adds their slots to
  // `freed`.
  void remove_unused(int32_t first_current, std::vector<int32_t> used, std::vector<uint32_t>& freed);

 private:
  struct Definition {
    std::array<int32_t, 3> references{};  // a frame's parent, file and function
    std::vector<uint32_t> slots;
    bool is_used = false;
  };

  std::unordered_map<int32_t, Definition> by_id_;
  int32_t highest_id_ = 0;
};

}  // namespace allotrace
