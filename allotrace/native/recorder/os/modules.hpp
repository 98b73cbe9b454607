// The binaries loaded in this process, and careful reads and writes of their memory.
#pragma once

#include <link.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace allotrace {

struct Span {
  uintptr_t start = 0, end = 0;
  bool holds(uintptr_t address) const { return address - start < end - start; }
};

struct Module {
  std::string path;  // empty for the program itself
  uintptr_t base = 0;
  Span whole, relro;
  std::vector<Span> writable;  // the part that the loader makes read-only afterwards included
  uintptr_t dynamic = 0;

  std::string file_name() const { return path.substr(path.rfind('/') + 1); }
  // Waits until another thread has finished loading it, and keeps it loaded. Returns its handle, or null.
  void* pin() const;
  bool needs(const std::string& prefix) const;
};

std::vector<Module> loaded_modules();
std::optional<Module> module_at(uintptr_t address);
// Changes whenever a binary is loaded.
uint64_t load_count();

// Copies memory that may not be there.
bool peek(uintptr_t address, void* into, size_t size);
std::string peek_string(uintptr_t address);

// Where the module keeps the address of a function that it imports.
std::vector<uintptr_t*> import_slots(const Module& module, const char* symbol);
// Those through which it calls a function, which may be one of its own.
std::vector<uintptr_t*> call_slots(const Module& module, const char* symbol);

// Stores a function pointer where other threads may be reading it, in a read-only table too.
bool patch(const Module& module, uintptr_t* slot, uintptr_t value);

}  // namespace allotrace
