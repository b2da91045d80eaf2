#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <millrace/error.hpp>
#include <millrace/report.hpp>
#include <millrace/training.hpp>

#include "support/stopwatch.hpp"

namespace millrace::cli {

/// Standard error: lines that stay, and on a terminal one last line that is redrawn.
class Console {
 public:
  Console();

  [[nodiscard]] bool is_terminal() const { return is_terminal_; }
  /// The characters that fit a line of the terminal.
  [[nodiscard]] static int columns();

  /// Takes the place of the redrawn line.
  void line(const std::string& text);
  void redraw(const std::string& text);

  /// A bar on a terminal, and elsewhere a line every few seconds.
  void show(const Progress& progress);

  /// While silent it prints nothing.
  void set_silent(bool silent) { silent_ = silent; }

  void warn(const std::string& message) { line("warning: " + warnings_.emplace_back(message)); }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  [[nodiscard]] WarningHandler warning_handler() {
    return [this](const std::string& message) { warn(message); };
  }

 private:
  bool is_terminal_;
  bool redrawn_ = false;
  bool silent_ = false;
  std::vector<std::string> warnings_;
  support::Stopwatch since_shown_;  ///< Since the last progress, and the last that stays.
  support::Stopwatch since_kept_;
};

/// Sets the line that says where the run's work is kept. Whatever ends the program early prints it
/// last, from any thread.
void set_last_words(const std::string& line);
void print_last_words();

/// The width of standard output, and whether it takes colours.
TextOptions output_style();

}  // namespace millrace::cli
