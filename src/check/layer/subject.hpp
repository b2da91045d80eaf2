#pragma once

// A user's layer or loss under test, and what each of its passes may do with each operand.

#include <millrace/layer.hpp>

#include "nn/layer.hpp"
#include "train/single_pass.hpp"

namespace millrace::training {

/// Not 1, so that a gradient that ignores it is wrong.
constexpr float kCheckedLossWeight = 0.5F;

/// The layer and its data, alike for every device and precision.
struct Specimen {
  nn::LayerPointer layer;
  bool is_loss = false;
  std::vector<Tensor> inputs;  ///< float32, but for a loss's labels.
  Tensor output_gradient;      ///< Of a layer.
  TensorMap state;
  CheckOptions options;
};

enum class Use : std::uint8_t {
  absent,
  undeclared,  ///< Absent in training, though the description could ask for it.
  read,
  overwritten,
  updated,  ///< Read and written.
  scratch,
};

/// A specimen on one device, in one precision.
class Subject {
 public:
  Subject(const Specimen& specimen, core::Device& device, Precision precision)
      : specimen_(specimen), device_(device), precision_(precision), rig_(device) {}

  [[nodiscard]] const Specimen& specimen() const { return specimen_; }
  [[nodiscard]] const nn::Signature& signature() const { return specimen_.layer->signature(); }
  /// "cuda:0 in bf16".
  [[nodiscard]] std::string place() const;
  [[nodiscard]] double tolerance() const;
  [[nodiscard]] bool uses_graphs() const;

  /// The passes of a training step, in order.
  [[nodiscard]] std::vector<PassCall> training_calls() const;
  [[nodiscard]] Use use(const PassCall& call, const Cell& cell) const;

  /// The operands before the first pass, over these rows of the specimen.
  [[nodiscard]] Frame frame_of(const std::vector<std::int64_t>& rows) const;
  [[nodiscard]] Frame whole_frame() const;
  /// Marks what the pass never gets as absent, and puts NaN in what it must write before reading.
  [[nodiscard]] Frame staged(const PassCall& call, Frame frame) const;

  /// Throws CheckFailure if the pass fails, or writes where it may not.
  Frame run(const PassCall& call, const Frame& frame);
  Frame stage_and_run(const PassCall& call, const Frame& frame) {
    return run(call, staged(call, frame));
  }
  /// Returns the frame after all of `training_calls` have run on it.
  Frame trained(Frame frame);

  [[noreturn]] void reject(const PassCall& call, const std::string& mistake) const;

 private:
  [[nodiscard]] Use use_in_gradient_pass(nn::PassKind kind, const Cell& cell) const;
  [[nodiscard]] bool wants_gradient(std::size_t input) const;
  void add_state(Frame& frame) const;

  const Specimen& specimen_;
  core::Device& device_;
  Precision precision_;
  core::Rig rig_;
};

/// The values in float32. Of scores, the losses.
[[nodiscard]] std::vector<float> numbers_of(const Cell& cell);
/// Whether they differ by at most `tolerance` of the expected ones' norm.
[[nodiscard]] bool nearly_equal(std::span<const float> values, std::span<const float> expected,
                                double tolerance);

// Each throws CheckFailure.

/// The rules on memory, repeatability, modes and graphs.
void check_rules(Subject& subject);
/// Against finite differences. Needs fp32.
void check_gradients(Subject& subject);
/// Against the same passes on another device or in another precision.
void check_agreement(Subject& subject, Subject& reference);

}  // namespace millrace::training
