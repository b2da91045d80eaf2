#pragma once

// A user's layers and losses for the CPU and the simulated GPU, right and wrong.

#include <functional>

#include <millrace/layer.hpp>
#include <millrace/trainer.hpp>

#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace::test {

enum class Mistake : std::uint8_t {
  none,
  wrong_input_gradient,
  wrong_weight_gradient,
  overwrites_weight_gradient,
  adds_to_input_gradient,
  misses_last_element,
  writes_past_the_end,
  writes_before_the_start,
  reads_past_the_end,
  changes_output_gradient,
  undeclared_inputs,
  undeclared_saved,
  undeclared_random,
  trusts_workspace,
  assumes_every_gradient,
  skips_both_gradients,
  counts_its_calls,
  keeps_a_value,
  updates_when_recomputing,
  updates_when_evaluating,
  draws_only_in_train,
  trains_with_statistics,
  mixes_rows,
  not_finite,
  wrong_on_the_gpu,
  wrong_in_bf16,
  ignores_loss_weight,
  divides_by_rows,
  forgets_correct,
  counts_too_many,
};

constexpr Support kEverywhere{.cuda = true, .bf16 = true};

/// y = tanh(weight[c] * a + bias) * b. Training drops a quarter of y and follows the mean of a,
/// which evaluation subtracts from a. It uses saved tensors, workspace and random numbers in every
/// pass.
[[nodiscard]] std::shared_ptr<Layer> gate(Mistake mistake = Mistake::none);

/// y = exp(rate * x), whose gradient passes read the output alone. `edit` changes its description,
/// and `hook` precedes each pass, with that pass's name.
[[nodiscard]] std::shared_ptr<Layer> growth(
    std::function<void(LayerDescription&)> edit = {},
    std::function<void(const std::string&, const LayerPass&)> hook = {});

/// Model::dropout at a half, which draws its mask again in place of saving it.
[[nodiscard]] std::shared_ptr<Layer> own_dropout();
[[nodiscard]] std::shared_ptr<Layer> own_relu();

/// Model::mse on a vector, except that a row with the label -1 counts for nothing.
[[nodiscard]] std::shared_ptr<Loss> own_mse(Mistake mistake = Mistake::none);

/// Two gates, two growths and two losses between linear layers, with values that skip layers.
/// `edit` applies to "grow1".
[[nodiscard]] Model custom_model(std::function<void(LayerDescription&)> edit = {});

/// The parameter is the kind of device.
class OnEachDevice : public testing::TestWithParam<std::string> {
 protected:
  [[nodiscard]] static Devices devices(int count = 1) { return devices_of(GetParam(), count); }

 public:
  [[nodiscard]] static Devices devices_of(const std::string& kind, int count);
};

[[nodiscard]] std::vector<std::string> device_kinds();

/// The weights after two steps of Adam on random batches.
[[nodiscard]] TensorMap trained_weights(const Model& model, const std::string& kind,
                                        const PlanOptions& options,
                                        const TrainerOptions& trainer_options = {});

}  // namespace millrace::test
