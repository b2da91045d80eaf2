#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include <millrace/error.hpp>
#include <millrace/report.hpp>

namespace millrace::cli {

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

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
};

/// Sets the line that says where the run's work is kept. Whatever ends the program early prints it
/// last, from any thread.
void set_last_words(const std::string& line);
void print_last_words();

/// The width of standard output, and whether it takes colours.
TextOptions output_style();

/// A bar on a terminal, and elsewhere a line every few seconds.
class Progress {
 public:
  /// With `steps_per_epoch` above 0 it counts epochs and leaves a line after each.
  Progress(Console& console, std::string unit, std::int64_t steps,
           std::int64_t steps_per_epoch = 0);

  /// Counts that many steps as done before the clock started. They went as far through the epochs
  /// as `batches` of today's size do.
  void resume_at(std::int64_t steps, std::int64_t batches) {
    done_ = first_ = steps;
    shift_ = batches - steps;
  }
  /// One more step has ended. `loss` is the figure to show.
  void advance(std::int64_t rows, double loss);

 private:
  [[nodiscard]] std::string figures() const;
  [[nodiscard]] std::string with_bar(const std::string& text) const;

  Console& console_;
  std::string unit_;
  std::int64_t steps_;
  std::int64_t steps_per_epoch_;
  Stopwatch clock_;
  std::int64_t first_ = 0;
  std::int64_t shift_ = 0;  ///< Turns a step into its place in the epochs.
  std::int64_t done_ = 0;
  std::int64_t rows_ = 0;
  double loss_ = 0;
  double shown_at_ = 0;
  double kept_at_ = 0;  ///< When the last line that stays was printed.
};

}  // namespace millrace::cli
