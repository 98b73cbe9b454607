// DWARF's line programs up to version 4, with NVIDIA's opcode for inlined calls.
#include "line_table.hpp"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace allotrace::kernels {
namespace {

enum Standard { Extended, Copy, AdvancePc, AdvanceLine, SetFile, ConstAddPc = 8, FixedAdvancePc };
enum Extension { EndSequence = 1, SetAddress, InlinedCall = 0x90 };

bool is_installed(const std::string& file) {
  return file.find("/include/") != file.npos || file.find("-packages/") != file.npos;
}

}  // namespace

// Throws std::out_of_range at the end of its bytes.
class LineTable::Reader {
 public:
  explicit Reader(std::string_view bytes, uint64_t start = 0, uint64_t size = UINT64_MAX)
      : rest(bytes.substr(start, size)) {}

  Reader take(uint64_t size) {
    const Reader part(rest, 0, size);
    rest = rest.substr(size);
    return part;
  }

  template <class Value>
  Value get() {
    Value value;
    std::memcpy(&value, take(sizeof value).rest.data(), sizeof value);
    return value;
  }

  std::string_view text() {
    const std::string_view found = take(rest.find('\0')).rest;
    take(1);
    return found;
  }

  int64_t leb128(bool is_signed = false) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 57; shift += 7) {
      const auto byte = get<uint8_t>();
      value |= uint64_t{byte & 0x7fu} << shift;
      if (byte < 0x80) return is_signed && byte & 0x40 ? value | UINT64_MAX << (shift + 7) : value;
    }
    throw std::out_of_range("a number is too long");
  }

  std::string_view rest;
};

struct LineTable::Relocation {
  std::string_view function;
  uint64_t offset;
};

LineTable::LineTable(std::string_view cubin) {
  try {
    const auto header = Reader(cubin).get<Elf64_Ehdr>();
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG)) return;
    const auto section = [&](uint64_t i) {
      return Reader(cubin, header.e_shoff + i * sizeof(Elf64_Shdr)).get<Elf64_Shdr>();
    };
    const auto bytes_of = [&](uint64_t i) { return Reader(cubin, section(i).sh_offset, section(i).sh_size).rest; };
    std::string_view lines;
    std::unordered_map<const char*, Relocation> relocations;  // by the place of the address
    for (uint32_t i = 0; i < header.e_shnum; ++i) {
      const Elf64_Shdr table = section(i);
      if (table.sh_type != SHT_REL && table.sh_type != SHT_RELA) continue;
      if (Reader(bytes_of(header.e_shstrndx), section(table.sh_info).sh_name).text() != ".debug_line") continue;
      lines = bytes_of(table.sh_info);
      for (Reader entries(bytes_of(i)); !entries.rest.empty();) {
        const auto entry = entries.get<Elf64_Rel>();
        const int64_t addend = table.sh_type == SHT_RELA ? entries.get<int64_t>() : 0;
        const auto symbol =
            Reader(bytes_of(table.sh_link), ELF64_R_SYM(entry.r_info) * sizeof(Elf64_Sym)).get<Elf64_Sym>();
        // A function that is not inlined lies in its kernel's section.
        std::string_view name = Reader(bytes_of(header.e_shstrndx), section(symbol.st_shndx).sh_name).text();
        if (name.rfind(".text.", 0) == 0) name.remove_prefix(6);
        relocations[Reader(lines, entry.r_offset).rest.data()] = {name, symbol.st_value + addend};
      }
    }
    for (Reader units(lines); !units.rest.empty();) read_unit(units.take(units.get<uint32_t>()), relocations);
  } catch (const std::out_of_range&) {
  }
  for (auto& [function, rows] : rows_) {
    std::stable_sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) {
      return std::pair(a.offset, a.line != 0) < std::pair(b.offset, b.line != 0);
    });
  }
}

void LineTable::read_unit(Reader unit, const std::unordered_map<const char*, Relocation>& relocations) {
  const auto version = unit.get<uint16_t>();
  if (version > 4) return;
  Reader header = unit.take(unit.get<uint32_t>());
  const uint64_t step = header.get<uint8_t>();
  header.take(version == 4 ? 2 : 1);
  const int line_base = header.get<int8_t>(), line_range = header.get<uint8_t>(), first_special = header.get<uint8_t>();
  const std::string_view operand_counts = header.take(first_special - 1).rest;
  if (!line_range) return;
  std::vector<std::string> folders{""};
  for (std::string_view folder; !(folder = header.text()).empty();) folders.push_back(std::string(folder) + "/");
  const uint32_t before_files = files_.size() - 1;  // they count from 1
  for (std::string_view name; !(name = header.text()).empty(); header.leb128(), header.leb128()) {
    const std::string& folder = folders.at(header.leb128());
    files_.push_back((name[0] == '/' ? "" : folder) + std::string(name));
  }

  const Row start{0, before_files + 1, 1};
  Row row = start;
  uint64_t caller = 0;  // a row of this sequence, from 1
  std::string_view function;
  std::vector<Row> sequence;
  const auto add = [&] {
    const bool goes_up = is_installed(files_.at(row.file)) && caller && caller <= sequence.size();
    sequence.push_back(goes_up ? Row{row.offset, sequence[caller - 1].file, sequence[caller - 1].line} : row);
  };
  while (!unit.rest.empty()) {
    const int opcode = unit.get<uint8_t>();
    if (opcode >= first_special) {
      row.offset += (opcode - first_special) / line_range * step;
      row.line += uint32_t(line_base + (opcode - first_special) % line_range);
      add();
    } else if (opcode == Extended) {
      Reader operands = unit.take(unit.leb128());
      const auto extension = operands.get<uint8_t>();
      if (extension == InlinedCall) caller = operands.leb128();
      if (const auto found = relocations.find(operands.rest.data());
          extension == SetAddress && found != relocations.end()) {
        function = found->second.function, row.offset = found->second.offset + operands.get<uint64_t>();
      }
      if (extension != EndSequence) continue;
      sequence.push_back({row.offset, 0, 0});
      std::vector<Row>& rows = rows_[std::string(function)];
      rows.insert(rows.end(), sequence.begin(), sequence.end());
      sequence.clear(), row = start, caller = 0, function = {};
    } else if (opcode == Copy) {
      add();
    } else if (opcode == AdvancePc) {
      row.offset += unit.leb128() * step;
    } else if (opcode == AdvanceLine) {
      row.line += uint32_t(unit.leb128(true));
    } else if (opcode == SetFile) {
      row.file = before_files + unit.leb128();
    } else if (opcode == ConstAddPc) {
      row.offset += (255 - first_special) / line_range * step;
    } else if (opcode == FixedAdvancePc) {
      row.offset += unit.get<uint16_t>();
    } else {
      for (uint8_t left = operand_counts[opcode - 1]; left; --left) unit.leb128();
    }
  }
}

LineTable::Place LineTable::at(const std::string& function, uint64_t offset) const {
  const auto found = rows_.find(function);
  if (found == rows_.end()) return {};
  const std::vector<Row>& rows = found->second;
  const auto after =
      std::partition_point(rows.begin(), rows.end(), [&](const Row& row) { return row.offset <= offset; });
  return after == rows.begin() || after[-1].line <= 0 ? Place{} : Place{files_[after[-1].file], after[-1].line};
}

}  // namespace allotrace::kernels
