// Layers that are fused within a stage give the bits of the same layers on two stages.

#include <millrace/models.hpp>

#include "plan/program.hpp"
#include "train/training.hpp"

namespace millrace::test {
namespace {

/// A pooled stem, and a block whose shortcut has a norm.
Model stem_and_block(std::int64_t channels) {
  Model model;
  const auto normalised = [&](const std::string& name, Value x, const Conv2dOptions& options) {
    return model.batch_norm(name + ".bn", model.conv2d(name + ".conv", x, options));
  };
  Value x = model.input("images", {17, 18, 3}, {DType::uint8});
  x = normalised("stem", x, {.channels = channels, .kernel = 5, .stride = 2, .padding = 2});
  x = model.max_pool("pool", model.relu("stem.relu", x), {.kernel = 3, .stride = 2, .padding = 1});
  const Value main = normalised("main", x, {.channels = channels, .padding = 1});
  const Value shortcut = normalised("side", x, {.channels = channels, .kernel = 1});
  x = model.relu("relu", model.add("add", main, shortcut));
  x = model.linear("fc", model.global_average_pool("average", x), {.features = 4});
  model.cross_entropy(x, model.labels("labels"));
  return model;
}

int fused_pairs(const Plan& plan) {
  int pairs = 0;
  for (const planning::StageCode& code : plan.program().training) {
    for (const planning::Instruction& instruction : code.instructions(planning::Phase::forward)) {
      pairs += instruction.inner != planning::kNone ? 1 : 0;
    }
  }
  return pairs;
}

TEST_F(Training, ACutBetweenFusedLayersChangesNoBit) {
  const Devices devices = devices_for(plan(chain(2), {}));
  for (const Precision precision : devices.info(0).precisions) {
    for (const std::int64_t channels : {5, 24}) {
      const Model model = stem_and_block(channels);
      PlanOptions whole{.batch = 6, .micro_batches = 1, .precision = precision};
      whole.norm_rows = channels == 5 ? 3 : 0;
      PlanOptions cut = whole;
      cut.split_before = {"pool", "main.bn"};
      ASSERT_EQ(fused_pairs(plan(model, whole)), 2);
      ASSERT_EQ(fused_pairs(plan(model, cut)), 0);
      EXPECT_TRUE(same_bits(train(model, {whole}), train(model, {cut})))
          << to_string(precision) << ", " << channels << " channels";
    }
  }
}

TEST_F(Training, AFrozenNormThatIsFoldedIntoItsConvolutionIsNeverCutFromIt) {
  Model model;
  Value x = model.input("images", {12, 12, 8});
  for (const std::string name : {"first", "second"}) {
    const Value y = model.batch_norm(
        name + ".bn",
        model.conv2d(name + ".conv", x, {.channels = 8, .padding = 1, .bias = false}));
    x = model.relu(name + ".relu", name == "first" ? y : model.add("add", y, x));
  }
  x = model.linear("fc", model.global_average_pool("average", x), {.features = 4});
  model.output("logits", x);
  model.cross_entropy(x, model.labels("labels"));
  const TensorMap trained = train(model, {{.batch = 4}, Adam{.lr = 0.05}});
  const TensorMap batch = random_batch(model, 4, 9);

  const Devices devices = devices_for(plan(model, {}));
  for (const Precision precision : devices.info(0).precisions) {
    const auto logits = [&](PlanOptions options) {
      options.batch = 4;
      options.micro_batches = 1;
      options.precision = precision;
      Trainer trainer = make_trainer(model, {options});
      trainer.set_weights(trained);
      if (!options.parameter_groups.empty()) {
        trainer.step(views_of(batch));
      }
      return trainer.predict(views_of(batch));
    };
    PlanOptions frozen{.parameter_groups = {{.names = {"first", "second"}, .frozen = true}}};
    frozen.frozen_statistics = {"*"};
    for (const PlanOptions& whole : {PlanOptions{.inference_only = true}, frozen}) {
      for (const char* name : {"first.bn", "second.conv", "second.bn"}) {
        PlanOptions cut = whole;
        cut.split_before = {name};
        EXPECT_TRUE(same_bits(logits(cut), logits(whole))) << name;
      }
    }
    EXPECT_EQ(fused_pairs(plan(model, frozen)), 2);
    EXPECT_TRUE(all_close(logits({.inference_only = true}), logits({}),
                          precision == Precision::fp32 ? 1e-6 : 0x1p-6));
  }
}

TEST_F(Training, WeightsThatStayPackedDuringAStepChangeNoBit) {
  const PlanOptions options{.batch = 6, .micro_batches = 3};
  const Model model = stem_and_block(32);
  EXPECT_TRUE(same_bits(train(model, {options, Adam{}, {.pack_weights = true}}),
                        train(model, {options, Adam{}, {.pack_weights = false}})));
}

TEST_F(Training, AFoldedStemHasTheGradientsOfAPlainOne) {
  const std::vector<Precision> precisions = devices_for(plan(chain(2), {})).info(0).precisions;
  Model model;
  const Value x = model.conv2d("conv", model.input("images", {21, 22, 3}),
                               {.channels = 8, .kernel = 7, .stride = 2, .padding = 3});
  model.mse(x, model.target("y", model.shape(x)));
  const PlanOptions folded{.batch = 3, .precision = Precision::bf16};
  ASSERT_EQ(plan(model, folded).program().network.nodes[0].shape(), (Shape{14, 14, 16}));
  EXPECT_EQ(plan(model, {.precision = Precision::tf32}).program().network.nodes[0].shape(),
            (Shape{21, 22, 4}));
  if (std::ranges::count(precisions, Precision::bf16) > 0) {
    EXPECT_TRUE(all_close(first_gradients(model, {folded}), first_gradients(model, {{.batch = 3}}),
                          0x1p-7));
  }
}

TEST_F(Training, AnImageUnderAHugeStrideIsNotFolded) {
  Model model;
  const Value x = model.conv2d("conv", model.input("images", {8, 8, 3}),
                               {.channels = 8, .kernel = 3, .stride = 1 << 30});
  model.mse(x, model.target("y", model.shape(x)));
  EXPECT_EQ(plan(model, {.precision = Precision::bf16}).program().network.nodes[0].shape(),
            (Shape{8, 8, 8}));
}

}  // namespace
}  // namespace millrace::test
