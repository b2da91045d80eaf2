#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <millrace/tensor.hpp>

namespace millrace {

namespace nn {
struct Network;
}

class Layer;
class Loss;

/// A tensor inside the Model that returned it, or inside a copy of that model.
struct Value {
  int index = -1;
};

/// A height and a width. One number stands for both.
struct Size2d {
  constexpr Size2d(int both) : height(both), width(both) {}  // NOLINT(*-explicit-*)
  constexpr Size2d(int h, int w) : height(h), width(w) {}
  int height{};
  int width{};
};

struct InputOptions {
  DType dtype = DType::float32;  ///< float32, or uint8, which the device divides by 255.
  /// Then (x - mean) / deviation along the last dimension: no entry, one, or one per channel.
  std::vector<float> mean{};
  std::vector<float> deviation{};
};

struct Conv2dOptions {
  std::int64_t channels = 0;
  Size2d kernel = 3;
  Size2d stride = 1;
  Size2d padding = 0;
  bool bias = true;
  /// Kaiming-normal weights by fan-out, as in torchvision's ResNets, in place of nn.Conv2d's.
  bool fan_out_init = false;
  /// Divides both the input's channels and `channels`. With one for each channel it is depthwise.
  std::int64_t groups = 1;
  Size2d dilation = 1;
  bool transposed = false;    ///< As nn.ConvTranspose2d.
  Size2d output_padding = 0;  ///< Of a transposed convolution. Less than the stride.
};

/// The pointwise functions, as PyTorch defines them.
enum class Activation : std::uint8_t {
  relu,
  relu6,
  silu,
  gelu,
  gelu_tanh,  ///< GELU with approximate="tanh".
  sigmoid,
  tanh,
  hard_swish,
  hard_sigmoid,
};

struct GroupNormOptions {
  std::int64_t groups = 1;  ///< Divides the channels.
  float epsilon = 1e-5F;
  bool affine = true;  ///< Whether it has a weight and a bias.
};

struct LayerNormOptions {
  float epsilon = 1e-5F;
  bool affine = true;
};

struct ScaleOptions {
  float initial = 1;
  /// The parameter's, such as {channels, 1, 1}. By default {channels}.
  Shape shape{};
};

/// Pixels to add at each edge of an image. A negative number crops.
struct Margins {
  int top = 0;
  int bottom = 0;
  int left = 0;
  int right = 0;
};

/// As the modes of torch.nn.functional.interpolate, without antialiasing.
enum class Resizing : std::uint8_t {
  bilinear,
  bilinear_aligned,  ///< With align_corners=True.
  nearest,
};

struct LinearOptions {
  std::int64_t features = 0;
  bool bias = true;
};

struct BatchNormOptions {
  float momentum = 0.1F;
  float epsilon = 1e-5F;
};

struct PoolOptions {
  Size2d kernel = 2;
  Size2d stride = 0;  ///< 0 means the kernel's size.
  Size2d padding = 0;
  bool ceil_mode = false;  ///< Keeps a last window that reaches past the padding.
};

/// As in PyTorch's cross_entropy. They apply to the loss of an evaluation too.
struct CrossEntropyOptions {
  float weight = 1;           ///< Of this term in the model's loss.
  float label_smoothing = 0;  ///< The share of each target that is spread evenly over the classes.
  /// Labels with this value add nothing to the loss, the gradients or the accuracy. The loss is the
  /// mean over the other labels of the whole batch, and 0 if there are none. The host counts them
  /// before each step, so it waits for labels in GPU memory and for the other processes.
  std::optional<std::int64_t> ignore_index{};
};

/// A directed acyclic graph of layers with static shapes. Shapes are those of one row, and images
/// are {height, width, channels}. Layers follow PyTorch's definitions. They run in the order in
/// which they were added, and their names must differ. A model holds no weights: a Trainer does.
/// Every method checks its arguments at once and throws InvalidArgument, naming the layer.
class Model {
 public:
  Model();
  Model(const Model& other);
  Model& operator=(const Model& other);
  ~Model();

  Value input(const std::string& name, const Shape& shape, const InputOptions& options = {});
  /// int64 classes: one per row by default, or {height, width} for one per pixel.
  Value labels(const std::string& name, const Shape& shape = {});
  /// float32 values to regress on.
  Value target(const std::string& name, const Shape& shape);

  Value conv2d(const std::string& name, Value x, const Conv2dOptions& options);
  /// Acts on the last dimension.
  Value linear(const std::string& name, Value x, const LinearOptions& options);
  /// Normalises each entry of the last dimension: after a convolution or after a linear layer.
  Value batch_norm(const std::string& name, Value x, const BatchNormOptions& options = {});
  /// Normalises each row by itself, over all positions of each group of the last dimension.
  Value group_norm(const std::string& name, Value x, const GroupNormOptions& options);
  /// Normalises each position by itself, over the last dimension.
  Value layer_norm(const std::string& name, Value x, const LayerNormOptions& options = {});
  Value relu(const std::string& name, Value x);
  Value activation(const std::string& name, Value x, Activation function);
  Value add(const std::string& name, Value x, Value y);
  /// The shapes are equal, or one of the two has a single position, which all of the other's share.
  Value multiply(const std::string& name, Value x, Value y);
  /// Multiplies each channel by a parameter, whose name is `name` itself.
  Value scale(const std::string& name, Value x, const ScaleOptions& options = {});
  Value max_pool(const std::string& name, Value x, const PoolOptions& options = {});
  /// Padding counts towards the mean, as it does in PyTorch.
  Value average_pool(const std::string& name, Value x, const PoolOptions& options = {});
  /// {height, width, channels} becomes {channels}.
  Value global_average_pool(const std::string& name, Value x);
  /// Orders the features channel first, as PyTorch does, so that linear weights carry over.
  Value flatten(const std::string& name, Value x);
  Value dropout(const std::string& name, Value x, float probability = 0.5F);
  /// Joins along the last dimension.
  Value concat(const std::string& name, const std::vector<Value>& parts);
  /// Repeats each pixel.
  Value upsample(const std::string& name, Value x, Size2d factor = 2);
  /// Sides of up to 16,384 pixels, before and after.
  Value resize(const std::string& name, Value x, Size2d size, Resizing mode = Resizing::bilinear);
  /// With zeros.
  Value pad(const std::string& name, Value x, const Margins& margins);
  /// A layer of your own: see layer.hpp.
  Value layer(const std::string& name, std::shared_ptr<const Layer> layer,
              const std::vector<Value>& inputs);

  /// Names a value that Trainer::predict returns.
  void output(const std::string& name, Value x);
  /// Adds a term to the loss. The classes are the last dimension of `logits`.
  void cross_entropy(Value logits, Value labels, float weight = 1);
  void cross_entropy(Value logits, Value labels, const CrossEntropyOptions& options);
  /// Adds a term to the loss: the mean squared error against a target, or against one-hot labels.
  void mse(Value prediction, Value target, float weight = 1);
  /// Adds a term of your own to the loss, against labels or a target: see layer.hpp.
  void loss(std::shared_ptr<const Loss> loss, Value prediction, Value target, float weight = 1);

  [[nodiscard]] Shape shape(Value value) const;
  /// What a training batch holds: the inputs, labels and targets.
  [[nodiscard]] std::vector<Field> fields() const;
  [[nodiscard]] std::int64_t parameter_count() const;

  /// For the library's own use.
  [[nodiscard]] const nn::Network& network() const { return *network_; }

 private:
  std::unique_ptr<nn::Network> network_;
};

/// The weights and running statistics that a Trainer with this seed starts from, in PyTorch's
/// names and layouts.
[[nodiscard]] TensorMap initial_weights(const Model& model, std::uint64_t seed);

}  // namespace millrace
