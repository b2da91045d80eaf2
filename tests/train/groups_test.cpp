// Parameter groups: rates, decay and freezing.

#include <algorithm>
#include <random>

#include <millrace/models.hpp>
#include <millrace/planner.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

TEST_F(Training, EachGroupTakesAnSgdStepWithItsOwnRateAndDecay) {
  const Model model = chain(3);
  Recipe run{{.stages = 2, .batch = 6}, Sgd{.lr = 0.1, .weight_decay = 0.5}, {}, 1};
  const TensorMap gradients = first_gradients(model, run);
  run.plan.parameter_groups = {{.names = {"*.bias"}, .weight_decay = 0},
                               {.names = {"fc2"}, .lr_scale = 3}};
  TensorMap expected = initial_weights(model, 0);
  for (auto& [name, tensor] : expected) {
    const bool bias = name.ends_with("bias");  // The first group has fc2.bias too.
    const double rate = name == "fc2.weight" ? 0.3 : 0.1;
    for (std::size_t i = 0; i < tensor.values<float>().size(); ++i) {
      float& value = tensor.values<float>()[i];
      value -= static_cast<float>(
          rate * (gradients.at(name).values<float>()[i] + (bias ? 0 : 0.5) * value));
    }
  }
  EXPECT_TRUE(all_close(train(model, run), expected, 1e-6));
}

/// Freezes each parameter by chance, but never the last one.
ParameterGroup frozen_at_random(const Model& model, const TensorMap& gradients, int seed) {
  const std::vector<std::string> cuts = cut_points(model);
  std::mt19937 random(seed);
  ParameterGroup group{.names = {"stem"}, .frozen = true};
  for (const auto& entry : gradients) {
    if (random() % 3 != 0 && !entry.first.starts_with(cuts.back() + ".")) {
      group.names.push_back(entry.first);
    }
  }
  return group;
}

TEST_F(Training, FreezingAnyParametersLeavesTheOthersGradientsAsTheyWere) {
  const std::vector<std::string> schedules{"1f1b", "zb-h1", "gpipe"};
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    const Model model = random_dag(seed);
    Recipe run{{.batch = 6, .micro_batches = 3}, AdamW{.lr = 0.01}, {.clip_grad_norm = 0.1}};
    TensorMap expected = first_gradients(model, run);
    const ParameterGroup frozen = frozen_at_random(model, expected, seed);
    std::erase_if(expected, [&](const auto& entry) {
      return entry.first.starts_with("stem.") ||
             std::count(frozen.names.begin(), frozen.names.end(), entry.first) > 0;
    });
    run.plan.parameter_groups = {frozen};
    const TensorMap on_one_device = train(model, run);
    run.plan.split_before = random_cuts(model, 2, seed);
    run.plan.schedule = schedules[seed % 3];
    run.plan.recompute = seed % 2 == 1;
    EXPECT_TRUE(all_close(first_gradients(model, run), expected, 1e-6));
    EXPECT_TRUE(same_bits(train(model, run), on_one_device));
    for (const auto& [name, before] : initial_weights(model, 0)) {
      if (name.ends_with("weight")) {
        EXPECT_EQ(relative_error(on_one_device.at(name), before) > 0, expected.contains(name))
            << name;
      }
    }
  }
}

TEST_F(Replicas, AFrozenStageAndAFrozenStartTrainAsOnOneDevice) {
  const Model model = chain(5, 40);
  Recipe run{{.batch = 8}, Sgd{.lr = 0.1, .momentum = 0.9}, {.clip_grad_norm = 0.05}, 3};
  run.plan.parameter_groups = {{.names = {"fc0", "fc1", "fc2", "fc4.bias"}, .frozen = true}};
  const TensorMap expected = train(model, run);
  run.plan.split_before = {"fc2"};
  run.plan.replicas = 2;
  run.plan.bucket_bytes = 256;
  for (const bool sharded : {false, true}) {
    run.plan.shard_optimizer = sharded;
    EXPECT_TRUE(all_close(train(model, run), expected, 1e-6));
  }
}

TEST_F(Replicas, TheyReduceEveryGradientThatIsNotFrozen) {
  for (int seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    const Model model = random_dag(seed);
    Recipe run{{.batch = 8, .micro_batches = 4}};
    run.plan.parameter_groups = {frozen_at_random(model, first_gradients(model, run), seed)};
    const TensorMap expected = first_gradients(model, run);
    run.plan.split_before = random_cuts(model, 1, seed);
    run.plan.replicas = run.plan.micro_batches = 2;
    run.plan.schedule = seed % 2 == 0 ? "zb-h1" : "1f1b";
    run.plan.shard_optimizer = seed >= 2;
    run.plan.bucket_bytes = 256;
    for (const auto& [name, gradient] : first_gradients(model, run)) {
      if (name.ends_with("weight")) {  // A bias before batch norm has only rounding for a gradient.
        EXPECT_LT(relative_error(gradient, expected.at(name)), 1e-5) << name;
      }
    }
  }
}

TEST(ParameterGroups, AFrozenBackboneCostsItsForwardPassAlone) {
  const Model model = models::resnet18({.image_size = 64, .classes = 10});
  const PlanOptions frozen{
      .batch = 64, .parameter_groups = {{.names = {"conv1", "bn1", "layer*"}, .frozen = true}}};
  const Plan whole = plan(model, {.batch = 64});
  const Plan forward = plan(model, {.batch = 64, .inference_only = true});
  EXPECT_NEAR(plan(model, frozen).stages()[0].flops_per_row / forward.stages()[0].flops_per_row, 1,
              1e-3);
  EXPECT_LT(plan(model, frozen).memory()[0].activations, whole.memory()[0].activations / 2);
  const Profile gpu = Profile::of_gpu("a100");
  EXPECT_LT(tune(model, frozen, gpu).best.timeline.step_seconds,
            predict(whole, gpu).step_seconds / 2);
}

TEST(ParameterGroups, WrongOnesAreRefused) {
  const auto planned = [](std::vector<ParameterGroup> groups) {
    return plan(chain(2), {.parameter_groups = std::move(groups)});
  };
  EXPECT_ERROR(planned({{.names = {"fc"}}}), InvalidArgument, "'fc'", "fc0, fc1");
  EXPECT_ERROR(planned({{.names = {"fc?"}}}), InvalidArgument, "'fc?'");
  EXPECT_ERROR(planned({{.frozen = true}}), InvalidArgument, "names nothing");
  EXPECT_ERROR(planned({{.names = {"fc0"}, .lr_scale = -1}}), InvalidArgument, "lr_scale of -1");
  EXPECT_ERROR(planned({{.names = {"*"}, .frozen = true}}), InvalidArgument, "nothing to train");
  PlanOptions many;
  for (int layer = 0; layer < 16; ++layer) {
    many.parameter_groups.push_back(
        {.names = {"fc" + std::to_string(layer)}, .lr_scale = 2.0 + layer});
  }
  EXPECT_ERROR(plan(chain(16), many), InvalidArgument, "at most 15");
}

}  // namespace
}  // namespace millrace::test
