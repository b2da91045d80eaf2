#pragma once

// Networks from and to ONNX files. In a build without ONNX, both functions throw InvalidArgument.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <millrace/error.hpp>
#include <millrace/models.hpp>

namespace millrace {

struct OnnxOptions {
  /// For a file that leaves its height and width free; by default 224. Otherwise it must agree.
  std::optional<Size2d> image_size{};
  /// Gives the last convolution or linear layer this many outputs, and leaves its tensors out of
  /// the weights. Load those with LoadOptions{.skip = {last_layer}}.
  std::optional<std::int64_t> new_classes{};
  InputOptions input{};
  models::Loss loss = models::Loss::cross_entropy;  ///< This and the next two: see models::Options.
  float label_smoothing = 0;
  models::LossBuilder custom_loss{};
  WarningHandler on_warning{};  ///< Hears what in the file will not train as it does in PyTorch.
};

struct OnnxModel {
  /// Like a built-in model, it has "images", "labels" and "logits". If the logits are an image,
  /// there is a label for each of its pixels.
  Model model{};
  TensorMap weights{};  ///< Under PyTorch's names, where the file has kept them.
  Shape image{};        ///< This and the next are of one row, with the channels last.
  Shape logits{};
  bool any_image_size = false;
  std::string last_layer{};  ///< The last convolution or linear layer.
  std::map<std::string, std::string> metadata{};
  std::string digest{};  ///< A checksum of the file and of its external data.
};

/// Throws DataError, which names the node that it cannot take.
[[nodiscard]] OnnxModel read_onnx(const std::string& path, const OnnxOptions& options = {});

/// Writes what computes the model's outputs, for any number of rows. Its inputs are float32, have
/// their channels first, and are already normalised. Throws InvalidArgument if that takes a layer
/// of your own, and DataError if the weights do not fit.
void write_onnx(const std::string& path, const Model& model, const TensorMap& weights,
                const std::map<std::string, std::string>& metadata = {});

}  // namespace millrace
