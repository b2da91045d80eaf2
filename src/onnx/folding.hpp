#pragma once

// Works out the arithmetic on shapes and other constants that exporters leave in a graph.

#include <optional>
#include <vector>

#include "onnx/node.hpp"

namespace millrace::onnx_io {

constexpr std::int64_t kMaxConstantElements = 1 << 20;

/// A tensor that does not depend on the images.
struct Known {
  Shape shape;
  std::vector<double> values;
  bool whole = true;  ///< Of an integer type, so its divisions truncate.

  /// Clamped to 2^62 either way, as ONNX writes "to the end" as the largest integer.
  [[nodiscard]] Shape integers() const;
};

/// A node's inputs. Those that it leaves out are empty.
using Operands = std::vector<std::optional<Known>>;

[[nodiscard]] Known to_known(const Tensor& tensor);
[[nodiscard]] Known list_of(const Shape& numbers);
[[nodiscard]] Known expanded(const Known& data, const Shape& shape);

/// The node's result, or none if its operator is not one that is folded.
[[nodiscard]] std::optional<Known> fold(const Node& node, const Operands& inputs);

/// The sizes after a Reshape, Flatten, Squeeze or Unsqueeze. `argument` is its second input.
[[nodiscard]] Shape reshaped(const Node& node, const Shape& shape,
                             const std::optional<Known>& argument);

/// The indices that a Slice takes on one axis.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t step = 1;
};

/// For each axis of `shape`. The first input is not read.
[[nodiscard]] std::vector<Range> slice_ranges(const Shape& shape, const Operands& inputs);

}  // namespace millrace::onnx_io
