#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "cli/job.hpp"
#include "support/file.hpp"

namespace millrace::cli {

/// Keeps what a run has learned, and sets the last words that say where.
///
/// A checkpoint that is there already and is not being resumed may be days of work and a forgotten
/// `--resume`, so it is kept under another name. A run may diverge and still be finite, so each
/// checkpoint gets a second name, `good_path`, once a later step's loss has shown it to be sound.
class Checkpointer {
 public:
  using Save = std::function<void(const std::string&, const CheckpointOptions&)>;

  /// Joint. Throws InvalidArgument if the disk has no room for the run's files.
  Checkpointer(const Job& job, Save save, Console& console);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  ~Checkpointer();

  /// The loss of the latest step, and the mean of the last few.
  void observe(double loss, double recent_mean);

  /// Joint. Does nothing without `--checkpoint`, or if that step is saved. Throws Error.
  void save(std::int64_t step, const LoaderPosition& position);
  /// Joint. Only warns of a file that cannot be written, because a later save may succeed.
  void try_to_save(std::int64_t step, const LoaderPosition& position);
  /// Joint. For a run that ends early: without `--checkpoint`, it saves beside `--save`.
  void rescue(std::int64_t step, const LoaderPosition& position);
  /// Gives back the room that was held for `--save`.
  void release_room() { room_.clear(); }

 private:
  [[nodiscard]] bool is_sound(double loss) const;
  void hold_room();
  void set_aside_earlier_run();
  void write(const std::string& path, std::int64_t step, const LoaderPosition& position);
  void point_to(const std::string& path, std::int64_t step, const std::string& output) const;

  const Job& job_;
  std::string path_;
  bool writes_;          ///< This rank does.
  std::string weights_;  ///< Rank 0's `--save`.
  Save save_;
  Console& console_;
  std::deque<support::Replacement> room_;
  std::string spare_name_;  ///< Of the earlier run's checkpoint, until the first save.
  std::optional<std::int64_t> saved_step_;
  std::optional<std::int64_t> unproven_step_;  ///< Of `path_`, while it is not known to be sound.
  std::optional<double> lowest_loss_;
  double recent_loss_ = 0;
};

}  // namespace millrace::cli
