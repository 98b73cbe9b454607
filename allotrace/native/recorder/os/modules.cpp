#include "modules.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace allotrace {
namespace {

Module describe(const dl_phdr_info& info) {
  Module module;
  module.path = info.dlpi_name ? info.dlpi_name : "";
  module.base = info.dlpi_addr;
  module.whole.start = UINTPTR_MAX;
  for (int i = 0; i < info.dlpi_phnum; ++i) {
    const ElfW(Phdr)& header = info.dlpi_phdr[i];
    const Span span{module.base + header.p_vaddr, module.base + header.p_vaddr + header.p_memsz};
    if (header.p_type == PT_GNU_RELRO) module.relro = span;
    if (header.p_type == PT_DYNAMIC) module.dynamic = span.start;
    if (header.p_type != PT_LOAD) continue;
    module.whole = {std::min(module.whole.start, span.start), std::max(module.whole.end, span.end)};
    if (header.p_flags & PF_W) module.writable.push_back(span);
  }
  return module;
}

// Calls `visit` until it returns true. It runs under the loader's lock.
template <class Visit>
void each_module(Visit visit) {
  dl_iterate_phdr([](dl_phdr_info* info, size_t, void* data) -> int { return (*static_cast<Visit*>(data))(*info); },
                  &visit);
}

}  // namespace

void* Module::pin() const { return dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD); }

bool Module::needs(const std::string& prefix) const {
  uintptr_t strings = 0;
  std::vector<uintptr_t> names;
  ElfW(Dyn) entry;
  for (uintptr_t at = dynamic; at && peek(at, &entry, sizeof entry) && entry.d_tag != DT_NULL; at += sizeof entry) {
    if (entry.d_tag == DT_STRTAB) strings = entry.d_un.d_ptr + (entry.d_un.d_ptr < base ? base : 0);
    if (entry.d_tag == DT_NEEDED) names.push_back(entry.d_un.d_val);
  }
  return std::any_of(names.begin(), names.end(),
                     [&](uintptr_t name) { return peek_string(strings + name).rfind(prefix, 0) == 0; });
}

std::vector<Module> loaded_modules() {
  std::vector<Module> modules;
  each_module([&](const dl_phdr_info& info) {
    modules.push_back(describe(info));
    return false;
  });
  return modules;
}

std::optional<Module> module_at(uintptr_t address) {
  std::optional<Module> found;
  each_module([&](const dl_phdr_info& info) {
    for (int i = 0; i < info.dlpi_phnum && !found; ++i) {
      const ElfW(Phdr)& header = info.dlpi_phdr[i];
      if (header.p_type == PT_LOAD && address - info.dlpi_addr - header.p_vaddr < header.p_memsz)
        found = describe(info);
    }
    return found.has_value();
  });
  return found;
}

uint64_t load_count() {
  uint64_t count = 0;
  each_module([&](const dl_phdr_info& info) {
    count = info.dlpi_adds;
    return true;
  });
  return count;
}

bool peek(uintptr_t address, void* into, size_t size) {
  const iovec local{into, size}, remote{reinterpret_cast<void*>(address), size};
  const ssize_t copied = process_vm_readv(getpid(), &local, 1, &remote, 1, 0);
  if (copied >= 0 || errno == EFAULT) return copied == static_cast<ssize_t>(size);
  // Some containers forbid that call. A pipe refuses a bad address just as well.
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK)) return false;
  const bool done = write(ends[1], remote.iov_base, size) == static_cast<ssize_t>(size) &&
                    read(ends[0], into, size) == static_cast<ssize_t>(size);
  close(ends[0]);
  close(ends[1]);
  return done;
}

std::string peek_string(uintptr_t address) {
  std::string text;
  char piece[256];
  while (text.size() < 1024) {
    const size_t size = sizeof piece - (address + text.size()) % sizeof piece;  // never across a page
    if (!peek(address + text.size(), piece, size)) break;
    char* end = std::find(piece, piece + size, '\0');
    text.append(piece, end);
    if (end != piece + size) break;
  }
  return text;
}

__attribute__((no_sanitize("address"))) static std::vector<uintptr_t*> slots_of(const Module& module,
                                                                                const char* symbol, bool of_calls) {
  uintptr_t tags[DT_NUM] = {};
  for (auto* entry = reinterpret_cast<const ElfW(Dyn)*>(module.dynamic); entry && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
  }
  const auto located = [&](int tag) { return tags[tag] + (tags[tag] < module.base ? module.base : 0); };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(located(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(located(DT_STRTAB));
  std::vector<uintptr_t*> slots;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    if (of_calls && table != DT_JMPREL) continue;
    const auto* relocation = reinterpret_cast<const ElfW(Rela)*>(located(table));
    for (size_t left = tags[table] ? tags[size] / sizeof *relocation : 0; left--; ++relocation) {
      const ElfW(Sym)& entry = symbols[ELF64_R_SYM(relocation->r_info)];
      if (!entry.st_name || (!of_calls && entry.st_shndx != SHN_UNDEF) || std::strcmp(names + entry.st_name, symbol))
        continue;
      slots.push_back(reinterpret_cast<uintptr_t*>(module.base + relocation->r_offset));
    }
  }
  return slots;
}

std::vector<uintptr_t*> import_slots(const Module& module, const char* symbol) {
  return slots_of(module, symbol, false);
}

std::vector<uintptr_t*> call_slots(const Module& module, const char* symbol) { return slots_of(module, symbol, true); }

bool patch(const Module& module, uintptr_t* slot, uintptr_t value) {
  const uintptr_t page_size = sysconf(_SC_PAGESIZE), page = reinterpret_cast<uintptr_t>(slot) & -page_size;
  // The loader protects whole pages only, and leaves the last, partial one writable.
  const bool read_only = Span{module.relro.start & -page_size, module.relro.end & -page_size}.holds(page);
  if (read_only && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(slot, value, __ATOMIC_RELEASE);
  if (read_only) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
  return true;
}

}  // namespace allotrace
