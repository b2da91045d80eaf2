#include "cli/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>
#include <utility>

#include "cli/text.hpp"
#include "support/printable.hpp"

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

Progress::Progress(Console& console, std::string unit, std::int64_t steps,
                   std::int64_t steps_per_epoch)
    : console_(console), unit_(std::move(unit)), steps_(steps), steps_per_epoch_(steps_per_epoch) {}

void Progress::advance(std::int64_t rows, double loss) {
  ++done_;
  rows_ += rows;
  loss_ = loss;

  const double now = clock_.seconds();
  const bool epoch_ended = steps_per_epoch_ > 0 && (done_ + shift_) % steps_per_epoch_ == 0;
  // Epochs of a tiny data set would otherwise flood the screen.
  const bool milestone = done_ == steps_ || (epoch_ended && now >= kept_at_ + 1);
  const double interval = console_.is_terminal() ? kSecondsBetweenRedraws : kSecondsBetweenLines;
  if (!milestone && done_ > first_ + 1 && now < shown_at_ + interval) {
    return;
  }
  shown_at_ = now;
  if (milestone || !console_.is_terminal()) {
    kept_at_ = now;
    console_.line(figures());
  } else {
    console_.redraw(with_bar(figures()));
  }
}

std::string Progress::figures() const {
  std::string text;
  if (steps_per_epoch_ > 0) {
    text = fmt::format("epoch {}/{}  ", (done_ + shift_ - 1) / steps_per_epoch_ + 1,
                       (steps_ + shift_ - 1) / steps_per_epoch_ + 1);
  }
  const double seconds = clock_.seconds();
  const double rate = static_cast<double>(rows_) / seconds;
  const double left =
      seconds / static_cast<double>(done_ - first_) * static_cast<double>(steps_ - done_);
  return text +
         fmt::format("{} {}/{}  loss {:.4f}  {:.{}f} samples/s  {}", unit_, done_, steps_, loss_,
                     rate, rate < 100 ? 1 : 0,
                     done_ == steps_ ? "in " + clock_text(seconds) : clock_text(left) + " left");
}

std::string Progress::with_bar(const std::string& text) const {
  // In steps of five, so that the bar does not twitch as the figures change their length.
  const std::int64_t room = (Console::columns() - std::ssize(text) - 3) / 5 * 5;
  const std::int64_t width = std::min<std::int64_t>(room, 30);
  if (width <= 0) {
    return text;
  }
  return fmt::format("[{:.<{}}] {}", std::string(width * done_ / steps_, '#'), width, text);
}

}  // namespace millrace::cli
