#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace millrace {

enum class Activity : std::uint8_t {
  forward,
  backward,  ///< Both gradients, and any recomputation.
  input_gradient,
  weight_gradient,
  optimizer,  ///< With the gradient norm.
  upload,
  download,
  transfer,  ///< Between stages.
  all_reduce,
};

/// Stands for the host where a device is expected.
inline constexpr int kHostDevice = -1;

/// One command on one stream. Devices count entries of the device list, and times are seconds from
/// the start of the step; work that overlaps the step before begins below 0.
struct Span {
  std::string name{};  ///< "2F7", or the tensor that moves.
  Activity activity = Activity::forward;
  int device = 0;
  std::string stream{};  ///< "compute", "upload", "download", "receive", "send" or "communication".
  int stage = -1;        ///< This and the next are -1 where they do not apply.
  int micro_batch = -1;
  double begin = 0;
  double end = 0;
  std::vector<int> producers{};  ///< The spans on other streams whose results it reads.

  // The ledger: spans that move bytes. An all-reduce has its own device at both ends.
  std::int64_t bytes = 0;
  int from = 0;
  int to = 0;
  double exposed = 0;  ///< How long it kept a compute stream idle. 0 if it was hidden.

  [[nodiscard]] bool computes() const { return activity <= Activity::optimizer; }
};

/// What one device's compute stream did during a step, in seconds. The parts add up to the step.
struct Breakdown {
  double forward = 0;
  double backward = 0;
  double optimizer = 0;
  double exposed_transfer = 0;
  double exposed_all_reduce = 0;
  double waiting_for_data = 0;  ///< The caller had not handed over the batch yet.
  double waiting_for_host = 0;  ///< Work could have run, but had not been launched.
  double bubble = 0;            ///< Another device had not finished what this one needs.

  [[nodiscard]] double busy() const { return forward + backward + optimizer; }
  [[nodiscard]] double total() const {
    return busy() + exposed_transfer + exposed_all_reduce + waiting_for_data + waiting_for_host +
           bubble;
  }
};

/// One training step, measured or predicted. It lasts from the end of the last kernel of the step
/// before to the end of its own.
struct Timeline {
  bool measured = false;
  std::string source{};   ///< Where the times come from, in words.
  std::int64_t step = 0;  ///< Counted from 1; 0 for a prediction.
  double start = 0;       ///< In seconds, on a clock that a trainer's timelines share.
  double step_seconds = 0;
  std::vector<Span> spans{};  ///< In the order of issue.
  std::vector<Breakdown> devices{};
  /// If it shows several processes: the most by which a rank's times may be off against rank 0's.
  double clock_error = 0;
  /// Of a prediction: the step may be longer or shorter by this factor, going by how much the
  /// profile's own timings varied. For a data sheet it is an assumption.
  double uncertainty = 1;

  /// The compute streams' idle share of the step.
  [[nodiscard]] double bubble_fraction() const;
};

}  // namespace millrace
