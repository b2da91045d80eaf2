#pragma once

// Runs single passes of a user's layer or loss outside any program, on values from the host.

#include <string>
#include <vector>

#include "core/rig.hpp"
#include "nn/layer.hpp"

namespace millrace::training {

enum class Part : std::uint8_t {
  input,
  output,
  scores,  ///< A loss's output, as two int32 for each row.
  saved,
  parameter,
  statistic,
  output_gradient,
  input_gradient,
  parameter_gradient,
  workspace,
  key,
};

/// One operand of a pass.
struct Cell {
  Part part = Part::input;
  std::size_t index = 0;  ///< 2 for inputs[2]. The cells of a part are listed in this order.
  std::string name;
  Tensor value;
  bool present = true;
};

/// All the operands of a pass.
struct Frame {
  std::int64_t rows = 0;
  std::vector<Cell> cells;

  /// Null if there is none.
  [[nodiscard]] const Cell* find(Part part, std::size_t index = 0) const;
};

struct PassCall {
  nn::PassKind kind = nn::PassKind::forward;
  Mode mode = Mode::train;
  bool graph = false;       ///< Captures the pass before its data arrives, then replays it.
  bool nan_guards = false;  ///< The operands lie between NaNs, in place of numbers near 0.5.
};

struct PassResult {
  Frame frame;
  std::string stray_write;  ///< "past the end of output". Empty if all guards are intact.
};

/// Runs one pass on the frame, and waits.
[[nodiscard]] PassResult run_pass(core::Rig& rig, Precision precision, const nn::Layer& layer,
                                  const PassCall& call, Frame frame);

/// float32 values in the activation type.
[[nodiscard]] Tensor to_activations(const TensorView& values, Precision precision);

/// A user's loss of a float32 prediction, in micro-batches of `rows` rows. Waits.
[[nodiscard]] std::vector<RowScore> score_on(core::Device& device, Precision precision,
                                             const nn::Layer& loss, const TensorView& prediction,
                                             const TensorView& target, std::int64_t rows);

}  // namespace millrace::training
