// A thread that makes a new chunk's pages just ahead of the writer, and unmaps the chunk before it.
//
// It changes no byte and holds no descriptor, so nothing waits for it. If it is late, the writer takes page faults.
#pragma once

#include <memory>

namespace allotrace {

class Chunk;

class Prefaulter {
 public:
  // Null where it would not help. `mapped` is a chunk of the file.
  static std::unique_ptr<Prefaulter> create(int file, const Chunk& mapped);
  // Takes no lock, so a forked child may run it.
  ~Prefaulter();

  void hand_over(std::shared_ptr<Chunk> fresh, std::shared_ptr<Chunk> full);

 private:
  struct Mailbox;
  static void* serve(void* mailbox);

  std::shared_ptr<Mailbox> mailbox_;
};

// Whether the kernel could. One call is far cheaper than a fault for each page.
bool populate(void* start, size_t length);

}  // namespace allotrace
