#include "cli/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>
#include <utility>

#include "support/printable.hpp"
#include "support/text.hpp"

namespace millrace::cli {
namespace {

constexpr const char* kEraseLine = "\r\033[K";
constexpr double kSecondsBetweenRedraws = 0.1;
constexpr double kSecondsBetweenLines = 10;

std::mutex last_words_mutex;
std::string last_words;

bool takes_escapes(int descriptor) {
  const char* kind = std::getenv("TERM");
  return ::isatty(descriptor) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

/// "3:07" or "1:03:07".
std::string clock_text(double seconds) {
  const std::int64_t whole = std::llround(std::min(seconds, 1e12));
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string figures_of(const Progress& now) {
  const double rate = static_cast<double>(now.rows) / now.seconds;
  const double left = now.seconds / static_cast<double>(now.step - now.resumed_steps) *
                      static_cast<double>(now.steps - now.step);
  return fmt::format(
      "{}{} {}/{}  {}{:.{}f} samples/s  {}",
      now.epochs > 0 ? fmt::format("epoch {}/{}  ", now.epoch, now.epochs) : "",
      now.purpose == Purpose::train ? "step" : "evaluation batch", now.step, now.steps,
      std::isnan(now.loss) ? "" : fmt::format("loss {:.4f}  ", now.loss), rate, rate < 100 ? 1 : 0,
      now.step == now.steps ? "in " + clock_text(now.seconds) : clock_text(left) + " left");
}

std::string with_bar(const Progress& now) {
  std::string text = figures_of(now);
  // In steps of five, so that the bar does not twitch as the figures change their length.
  const std::int64_t room = (Console::columns() - std::ssize(text) - 3) / 5 * 5;
  const std::int64_t width = std::min<std::int64_t>(room, 30);
  if (width <= 0) {
    return text;
  }
  return fmt::format("[{:.<{}}] {}", std::string(width * now.step / now.steps, '#'), width, text);
}

}  // namespace

Console::Console() : is_terminal_(takes_escapes(STDERR_FILENO)) {}

int Console::columns() {
  winsize size{};
  const bool known = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return (known ? size.ws_col : 80) - 1;  // Some terminals wrap once the last column is used.
}

void Console::line(const std::string& text) {
  if (silent_) {
    return;
  }
  std::fputs(((redrawn_ ? kEraseLine : "") + support::printable_lines(text) + "\n").c_str(),
             stderr);
  redrawn_ = false;
}

void Console::redraw(const std::string& text) {
  if (silent_) {
    return;
  }
  std::fputs((kEraseLine + text.substr(0, columns())).c_str(), stderr);
  redrawn_ = true;
}

void set_last_words(const std::string& line) {
  const std::lock_guard lock(last_words_mutex);
  last_words = line;
}

void print_last_words() {
  const std::lock_guard lock(last_words_mutex);
  if (!last_words.empty()) {
    Console().line(std::exchange(last_words, {}));
  }
}

TextOptions output_style() {
  const char* no_color = std::getenv("NO_COLOR");
  TextOptions style{.color =
                        takes_escapes(STDOUT_FILENO) && (no_color == nullptr || no_color[0] == 0)};
  winsize size{};
  if (const char* stated = std::getenv("COLUMNS")) {
    std::from_chars(stated, stated + std::strlen(stated), style.columns);
  } else if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    style.columns = size.ws_col - 1;
  }
  return style;
}

void Console::show(const Progress& progress) {
  const bool first = progress.step == progress.resumed_steps + 1;
  if (first) {
    since_kept_ = {};
  }
  // Epochs of a tiny data set would otherwise flood the screen.
  const bool milestone =
      progress.step == progress.steps || (progress.ends_epoch && since_kept_.seconds() >= 1);
  if (!milestone && !first &&
      since_shown_.seconds() < (is_terminal_ ? kSecondsBetweenRedraws : kSecondsBetweenLines)) {
    return;
  }
  since_shown_ = {};
  if (milestone || !is_terminal_) {
    since_kept_ = {};
    line(figures_of(progress));
  } else {
    redraw(with_bar(progress));
  }
}

}  // namespace millrace::cli
