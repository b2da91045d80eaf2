#pragma once

// Layers and losses of your own, and checks for them. See docs/guide/custom-layers.md.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <millrace/device.hpp>
#include <millrace/error.hpp>
#include <millrace/tensor.hpp>

#ifndef MILLRACE_HOST_DEVICE
#ifdef __CUDACC__
#define MILLRACE_HOST_DEVICE __host__ __device__
#else
#define MILLRACE_HOST_DEVICE
#endif
#endif

namespace millrace {

// What a layer or a loss declares.

struct Initializer {
  enum class Kind : std::uint8_t { constant, uniform, normal };
  Kind kind = Kind::constant;
  double value = 0;  ///< The constant, the bound on either side of 0, or the standard deviation.
};

/// A parameter or a running statistic: dense, row-major and float32 in every precision.
struct StateDescription {
  std::string name{};  ///< "weight" in the layer "gate" is saved and loaded as "gate.weight".
  Shape shape{};
  Initializer initializer{};
};

/// Memory that the plan sets aside for a layer. It is not initialised.
struct Storage {
  Shape shape{};
  std::optional<DType> dtype = DType::float32;  ///< None means the activations' type.
  bool per_row = true;  ///< One such tensor for each row; else one for the micro-batch.
};

/// What a gradient pass gets of the forward pass. What no pass reads is freed early.
struct Reads {
  bool inputs = true;
  bool output = false;
  bool saved = true;
};

/// `plan` refuses a precision that is not supported, and a Trainer a device.
struct Support {
  bool cpu = true;
  bool cuda = false;
  bool bf16 = false;  ///< Under fp32 and tf32, which are always supported, activations are float.
  /// The passes only enqueue work that depends on their arguments alone, so they can be captured
  /// once and replayed. If not, they are called every time, between graphs of the other layers.
  bool graphs = true;
};

/// Floating-point operations per row, for balancing cuts. The operands' bytes are counted anyway.
struct Flops {
  double forward = 0;
  double input_gradient = 0;
  double weight_gradient = 0;
};

struct LayerDescription {
  Shape output{};  ///< Of one row.
  std::vector<StateDescription> parameters{};
  /// Only `forward` in Mode::train may change them. Nothing but evaluation may depend on one that
  /// changes, because other micro-batches update it between one micro-batch's passes.
  std::vector<StateDescription> statistics{};
  std::vector<Storage> saved{};        ///< Written by `forward` for the gradient passes.
  std::optional<Storage> workspace{};  ///< Lasts for one pass.
  Reads input_gradient_reads{};
  Reads weight_gradient_reads{};
  /// `input_gradient` also adds the parameters' gradients, and `weight_gradient` is never called.
  bool fused_gradients = false;
  bool random = false;  ///< The passes call LayerPass::random.
  Flops flops{};
  Support support{};
};

struct LossDescription {
  /// A batch is refused unless its labels are below this. 0 takes the prediction's last size. Only
  /// labels that training gets in GPU memory reach `score` unchecked: give such a row a NaN loss.
  std::int64_t classes = 0;
  std::int64_t least_label = 0;  ///< 0, or below 0 to admit a mark such as "ignore this one".
  std::optional<Storage> workspace{};
  double flops = 0;  ///< Per row.
  Support support{};
};

// What a pass gets.

/// For the library's own use.
[[noreturn]] void refuse_operand(std::string_view name, DType dtype, std::size_t element_bytes);

/// A dense row-major tensor in the device's memory, aligned to 256 bytes. No two overlap, unless a
/// layer was given one Value twice.
template <typename Void>
struct Operand {
  template <typename T>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const T*, T*>;

  Void* data = nullptr;  ///< Null if this pass does not get it.
  DType dtype = DType::float32;
  std::span<const std::int64_t> shape{};  ///< As described: of one row, if it has rows.
  std::int64_t count = 0;                 ///< The elements of all rows.
  std::string_view name{};                ///< For messages.

  /// The elements. Throws InvalidArgument if they are absent or `T` has not their size.
  template <typename T>
  [[nodiscard]] Pointer<T> get() const {
    if (data == nullptr) {
      refuse_operand(name, dtype, 0);
    }
    return get_if<T>();
  }

  /// The same, but null if they are absent.
  template <typename T>
  [[nodiscard]] Pointer<T> get_if() const {
    if (data != nullptr && size_of(dtype) != std::int64_t{sizeof(T)}) {
      refuse_operand(name, dtype, sizeof(T));
    }
    return static_cast<Pointer<T>>(data);
  }
};

/// Random numbers that depend only on the seed, the layer, the row's place in the whole run and
/// `index`. So every pass, cut and replay sees the same. Pass it to a kernel by value, and draw
/// there: it reads the device's memory.
struct Random {
  const std::uint64_t* position = nullptr;  ///< The seed, and the rows before this micro-batch.
  std::uint64_t layer = 0;

  /// `row` counts within the micro-batch.
  [[nodiscard]] MILLRACE_HOST_DEVICE std::uint64_t bits(std::uint64_t row,
                                                        std::uint64_t index) const {
    return mix(mix(mix(position[0], layer), position[1] + row), index);
  }

  /// In [0, 1).
  [[nodiscard]] MILLRACE_HOST_DEVICE float uniform(std::uint64_t row, std::uint64_t index) const {
    return static_cast<float>(static_cast<std::uint32_t>(bits(row, index) >> 40U)) * 0x1p-24F;
  }

 private:
  /// SplitMix64.
  MILLRACE_HOST_DEVICE static std::uint64_t mix(std::uint64_t key, std::uint64_t counter) {
    std::uint64_t z = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
    z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27U)) * 0x94D049BB133111EBULL;
    return z ^ (z >> 31U);
  }
};

enum class Mode : std::uint8_t {
  train,
  recompute,  ///< Gives the bits of `train` again, and leaves the running statistics alone.
  evaluate,   ///< Some rows may be padding, so no row's result may depend on another row.
};

/// One call on one micro-batch. On a GPU that device is current, and the pass enqueues all its work
/// on `stream` and returns. It throws if a launch fails: the library has a CUDA runtime of its own,
/// and cannot see the errors of yours. On the CPU it does the work, on the device's thread.
struct PassContext {
  CUstream_st* stream = nullptr;  ///< The cudaStream_t; null on the CPU.
  int gpu = -1;                   ///< The CUDA ordinal; -1 on the CPU.
  Precision precision = Precision::fp32;
  Mode mode = Mode::train;
  std::int64_t rows = 0;
  Operand<void> workspace{};
};

/// Inputs, output and their gradients are activations: bfloat16 under bf16, else float32.
struct LayerPass : PassContext {
  std::vector<Operand<const void>> inputs{};
  Operand<void> output{};  ///< `forward` writes all of it.
  std::vector<Operand<void>> saved{};
  std::vector<Operand<const void>> parameters{};
  std::vector<Operand<void>> statistics{};
  Operand<const void> output_gradient{};
  /// `input_gradient` overwrites them. One that nobody needs is absent.
  std::vector<Operand<void>> input_gradients{};
  /// `weight_gradient` adds the sum over the rows to them. That of a frozen parameter is ignored.
  std::vector<Operand<void>> parameter_gradients{};
  Random key{};  ///< For the library's own use.

  /// Throws InvalidArgument when evaluating, or unless LayerDescription::random is set.
  [[nodiscard]] Random random() const;
};

struct RowScore {
  float loss = 0;            ///< The batch's loss is the mean of these.
  std::int32_t correct = 0;  ///< How many of the row's labels were predicted. 0 against a target.
};

struct LossPass : PassContext {
  Operand<const void> prediction{};
  Operand<const void> target{};  ///< int64 labels, or float32 values.
  RowScore* scores = nullptr;    ///< One to write for each row.
  /// To overwrite with the gradient of `weight` times the row's own loss. Absent if not needed.
  Operand<void> gradient{};
  float weight = 1;
};

// What you derive from.

/// A layer holds settings and nothing that changes: replicas share it and call it from several
/// threads, and other micro-batches' passes come between those of one. The same arguments must give
/// the same bits. What a pass throws reaches the caller as a DeviceError that names the layer.
class Layer {
 public:
  virtual ~Layer() = default;

  /// Gets the shape of one row of each input. Throws InvalidArgument if they do not suit.
  [[nodiscard]] virtual LayerDescription describe(const std::vector<Shape>& inputs) const = 0;
  virtual void forward(const LayerPass& pass) const = 0;
  /// Not called if it has no gradient to give.
  virtual void input_gradient(const LayerPass& pass) const = 0;
  /// Needed by a layer with parameters, unless its gradients are fused. It may run much later than
  /// `input_gradient`, or without it.
  virtual void weight_gradient(const LayerPass& pass) const;
};

/// The rules of a Layer hold for a loss too. A row's score depends on that row alone.
class Loss {
 public:
  virtual ~Loss() = default;

  /// Throws InvalidArgument if the two do not suit.
  [[nodiscard]] virtual LossDescription describe(const Shape& prediction,
                                                 const Field& target) const = 0;
  virtual void score(const LossPass& pass) const = 0;
};

// Checks.

/// A mistake that a check found. The message names the pass and the tensor, and says what to fix.
class CheckFailure : public Error {
 public:
  using Error::Error;
};

struct CheckOptions {
  std::int64_t rows = 5;
  std::uint64_t seed = 0;
  /// Values in place of random ones from -2 to 2, with `rows` rows: one tensor for each input, or
  /// a loss's prediction and target.
  std::vector<Tensor> inputs{};
  /// Values for parameters and statistics, by their names within the layer. Other parameters get
  /// their initial values with some noise.
  TensorMap state{};
  std::vector<int> constant_inputs{};  ///< Those that have no gradient to check, such as indices.
  int probes = 128;         ///< Finite differences are taken at this many elements of each tensor.
  double tolerance = 2e-3;  ///< Of a relative error in fp32. Reduced precisions get 16 times that.
};

/// Runs every pass and mode on the first of the devices, in each precision that both support, on
/// inputs with these row shapes. It compares gradients with finite differences, and a GPU with the
/// CPU if the layer has both, and looks for breaches of the rules in this header. Throws
/// CheckFailure at the first mistake, and InvalidArgument for a wrong request. Waits.
void check_layer(const Layer& layer, const std::vector<Shape>& inputs, const Devices& devices,
                 const CheckOptions& options = {});
/// The same for a loss. The target is int64 for labels, else float32.
void check_loss(const Loss& loss, const Shape& prediction, const Field& target,
                const Devices& devices, const CheckOptions& options = {});

}  // namespace millrace
