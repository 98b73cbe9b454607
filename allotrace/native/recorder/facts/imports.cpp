#include "imports.hpp"

#include <cstring>

namespace allotrace {

bool redirect_import(const Module& module, std::string_view symbol, void* replacement) {
  uintptr_t values[DT_NUM] = {};
  for (auto* entry = reinterpret_cast<const ElfW(Dyn)*>(module.dynamic); entry && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag >= 0 && entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
  }
  const auto address = [&](int tag) { return values[tag] + (values[tag] < module.base ? module.base : 0); };
  if (!values[DT_JMPREL] || values[DT_PLTREL] != DT_RELA) return false;
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* strings = reinterpret_cast<const char*>(address(DT_STRTAB));
  const auto* relocations = reinterpret_cast<const ElfW(Rela)*>(address(DT_JMPREL));
  bool found = false;
  for (size_t i = 0; i < values[DT_PLTRELSZ] / sizeof *relocations; ++i) {
    const char* name = strings + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
    if (std::strncmp(name, symbol.data(), symbol.size()) || name[symbol.size()]) continue;
    auto* slot = reinterpret_cast<uintptr_t*>(module.base + relocations[i].r_offset);
    found |= patch(module, slot, reinterpret_cast<uintptr_t>(replacement));
  }
  return found;
}

}  // namespace allotrace
