#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <millrace/model.hpp>

/// Image classifiers. Each has the input "images", the labels "labels" and the output "logits".
namespace millrace::models {

enum class Loss : std::uint8_t { cross_entropy, mse };

/// Declares a model's labels or targets, and adds its losses on `logits`.
using LossBuilder = std::function<void(Model& model, Value logits)>;

struct Options {
  Size2d image_size = 224;
  std::int64_t channels = 3;
  std::int64_t classes = 1000;
  InputOptions input{};
  Loss loss = Loss::cross_entropy;
  /// The hidden widths of `mlp` (default 256, 128), or the two channel counts and the hidden
  /// width of `cnn` (default 16, 32, 128). The ResNets take none.
  std::vector<std::int64_t> widths{};
  float label_smoothing = 0;  ///< Of the cross-entropy.
  LossBuilder custom_loss{};  ///< Takes the place of "labels", `loss` and `label_smoothing`.
};

/// flatten, then fc1, relu1, fc2, ... with no ReLU after the last.
[[nodiscard]] Model mlp(const Options& options);
/// Two blocks (conv1, bn1, relu1, pool1; conv2, ...) of 3x3 convolutions without bias and 2x2 max
/// pooling, then flatten, fc1, relu3 and fc2.
[[nodiscard]] Model cnn(const Options& options);

/// torchvision's, parameter for parameter.
[[nodiscard]] Model resnet18(const Options& options);
[[nodiscard]] Model resnet34(const Options& options);
[[nodiscard]] Model resnet50(const Options& options);
[[nodiscard]] Model resnet101(const Options& options);
[[nodiscard]] Model resnet152(const Options& options);

[[nodiscard]] std::vector<std::string> names();
[[nodiscard]] Model by_name(const std::string& name, const Options& options);

}  // namespace millrace::models
