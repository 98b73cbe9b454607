#pragma once

#include <cstring>

namespace allotrace {

// The program's arguments may lie at any address.
template <class Word>
Word read(const void* bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

}  // namespace allotrace
