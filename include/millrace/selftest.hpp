#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <millrace/device.hpp>

namespace millrace {

/// One thing that was checked on one device, or on several together.
struct SelftestRow {
  std::string check{};   ///< A primitive's name, "graph_replay", "peer_copy" or "all_reduce".
  std::string device{};  ///< "cuda:0"; "cuda:0>cuda:1" for a link; "cuda:0,cuda:1" for a sum.
  std::optional<Precision> precision{};  ///< None for links and sums.
  /// The relative error of the case that came nearest to its tolerance, not counting one rounding
  /// to bfloat16. Infinite if the check gave no result, or if one that must be exact was not.
  double error = 0;
  double tolerance = 0;
  std::string failure{};  ///< The case that failed and how. Empty if none did.

  [[nodiscard]] bool passed() const { return failure.empty(); }
};

struct SelftestOptions {
  /// Receives each row when it is known. What it throws ends the self-test.
  std::function<void(const SelftestRow&)> on_row{};
};

/// Compares every kernel, convolution pass and precision of each device with a one-thread CPU
/// device, and checks graph replay, each link between two devices and an all-reduce over all.
/// A device of the same model as an earlier one runs only the largest case of each primitive.
/// A failing device gives failed rows, not an exception. Waits.
[[nodiscard]] std::vector<SelftestRow> selftest(const Devices& devices,
                                                const SelftestOptions& options = {});

}  // namespace millrace
