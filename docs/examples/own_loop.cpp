// A loop of your own: batches from your memory, two calls for each update, clipping, and an
// optimizer that Millrace does not have. It fits y = 3 x0 - 2 x1.

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include <millrace/millrace.hpp>

namespace mr = millrace;

int main() {
  constexpr std::int64_t kRows = 32;
  mr::Model model;
  mr::Value x = model.linear("hidden", model.input("x", {2}), {.features = 16});
  x = model.linear("out", model.relu("relu", x), {.features = 1});
  model.mse(x, model.target("y", {1}));

  // The library's optimizer never runs, so it needs no state.
  const mr::Plan plan = mr::plan(model, {.stages = 2, .batch = kRows, .optimizer_states = 0});
  mr::Trainer trainer(plan, mr::open_devices("cpu:0,cpu:1"), mr::Sgd{});

  std::mt19937 engine(1);
  std::normal_distribution<float> normal;
  std::vector<float> inputs(kRows * 2);
  std::vector<float> targets(kRows);
  const auto next_batch = [&] {  // The trainer has copied the last one by now.
    for (std::int64_t row = 0; row < kRows; ++row) {
      inputs[2 * row] = normal(engine);
      inputs[2 * row + 1] = normal(engine);
      targets[row] = 3 * inputs[2 * row] - 2 * inputs[2 * row + 1];
    }
    return mr::Batch{{"x", {inputs.data(), mr::DType::float32, {kRows, 2}}},
                     {"y", {targets.data(), mr::DType::float32, {kRows, 1}}}};
  };

  const std::vector<mr::ParameterView> parameters = trainer.parameters();
  double loss = 0;
  for (int step = 0; step < 300; ++step) {
    trainer.forward_backward(next_batch(), mr::Accumulate::more);
    loss = trainer.forward_backward(next_batch()).loss();
    trainer.clip_grad_norm(1);
    const double scale = trainer.gradient_scale();
    trainer.synchronize();  // On a GPU: run_before, your kernel, run_after.
    const double rate = 0.05 * (1 - step / 300.0);
    for (const mr::ParameterView& parameter : parameters) {
      for (std::int64_t i = 0; i < parameter.extent; ++i) {
        const double gradient = parameter.gradients[i] * scale;
        parameter.values[i] -= static_cast<float>(rate * gradient / (std::abs(gradient) + 0.1));
      }
    }
    trainer.commit_parameters();
  }
  std::printf("loss %.5f\n", loss);
  return loss < 0.01 ? 0 : 1;
}
