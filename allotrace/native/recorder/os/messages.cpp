#include "messages.hpp"

#include <locale.h>
#include <signal.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cwchar>

namespace allotrace {
namespace {

// The characters that terminal.py spells out.
bool is_control(wchar_t c) {
  return c < 0x20 || (c >= 0x7F && c <= 0x9F) || (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
}

std::string escape(const std::string& text) {
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t programs = uselocale(utf8);
  std::string escaped;
  for (size_t at = 0; at < text.size();) {
    wchar_t character = 0;
    std::mbstate_t state{};
    const size_t length = std::mbrtowc(&character, &text[at], text.size() - at, &state);
    if (length <= text.size() - at && !is_control(character)) {
      escaped.append(text, at, length);
      at += length;
    } else {
      char spelled[5];
      std::snprintf(spelled, sizeof spelled, "\\x%02x", static_cast<unsigned char>(text[at++]));
      escaped += spelled;
    }
  }
  uselocale(programs);
  return escaped;
}

}  // namespace

void say(const std::string& message) {
  const std::string line = "allotrace: " + escape(message) + "\n";
  // With stderr a closed pipe, the write must not kill a program that would never have written there.
  sigset_t pipe, before;
  sigemptyset(&pipe);
  sigaddset(&pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe, &before);
  if (write(STDERR_FILENO, line.data(), line.size()) < 0 && errno == EPIPE) {
    const timespec now{};
    sigtimedwait(&pipe, nullptr, &now);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace allotrace
