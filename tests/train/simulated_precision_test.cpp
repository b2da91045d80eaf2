#include <filesystem>
#include <numeric>

#include <millrace/data.hpp>
#include <millrace/models.hpp>

#include "train/simulated.hpp"

namespace millrace::test {
namespace {

TEST_F(Simulated, ReducedPrecisionsFollowFp32OnFashionMnist) {
  const char* const path = "/usr/share/datasets/fashion-mnist";
  if (!std::filesystem::exists(path)) {
    GTEST_SKIP() << "Debian's dataset-fashion-mnist is not installed";
  }
  const Splits data = open_dataset(path);
  const Model model = models::cnn({.image_size = 28,
                                   .channels = 1,
                                   .classes = 10,
                                   .input = data.train->input_options(),
                                   .widths = {8, 16, 32}});
  const auto losses = [&](Precision precision) {
    Trainer trainer = make_trainer(
        model, {{.stages = 2, .batch = 16, .micro_batches = 2, .precision = precision}, Adam{}});
    Loader loader(data.train, {.batch = 16});
    std::vector<double> values(20);
    for (double& value : values) {
      value = trainer.step(loader.next()).loss();
    }
    return values;
  };
  const auto mean = [](const std::vector<double>& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  };
  const std::vector<double> exact = losses(Precision::fp32);
  EXPECT_LT(exact.back(), 0.8 * exact.front());
  for (const Precision precision : {Precision::tf32, Precision::bf16}) {
    const std::vector<double> rounded = losses(precision);
    RecordProperty(to_string(precision), std::to_string(mean(rounded) / mean(exact)));
    EXPECT_NEAR(mean(rounded) / mean(exact), 1, 0.05);
    EXPECT_NE(rounded, exact);
  }
}

TEST_F(Simulated, IdenticalMicroBatchesInBf16GiveTheGradientOfOne) {
  constexpr std::int64_t kCopies = 512;
  Model model;
  Value x = model.conv2d("conv", model.input("x", {3, 3, 2}), {.channels = 8, .kernel = 2});
  x = model.linear("fc", model.flatten("flat", model.relu("relu", x)), {.features = 4});
  model.cross_entropy(x, model.labels("labels"));
  const TensorMap one = random_batch(model, 1, 0);
  TensorMap many = random_batch(model, kCopies, 0);
  for (auto& [name, tensor] : many) {
    const std::span<const std::byte> row = one.at(name).bytes();
    for (std::size_t i = 0; i < tensor.bytes().size(); ++i) {
      tensor.bytes()[i] = row[i % row.size()];
    }
  }
  const auto gradients = [&](const TensorMap& batch, std::int64_t rows) {
    Trainer trainer =
        make_trainer(model, {{.batch = rows, .micro_batch_size = 1, .precision = Precision::bf16}});
    trainer.forward_backward(views_of(batch));
    return trainer.gradients();
  };
  // A sum kept in bf16 stops growing at 256 terms. In fp32 each addition rounds by 6e-8.
  EXPECT_TRUE(all_close(gradients(many, kCopies), gradients(one, 1), 2e-5));
}

TEST_F(Simulated, Bf16TrainsToTheSameBitsWhateverTheCut) {
  for (int seed = 0; seed < 6; ++seed) {
    const Model model = random_dag(seed);
    Recipe recipe{{.batch = 7, .micro_batches = 3, .precision = Precision::bf16}};
    const TensorMap expected = train(model, recipe);
    recipe.plan.split_before = random_cuts(model, 3, seed);
    recipe.plan.recompute = seed % 2 == 0;
    EXPECT_TRUE(same_bits(train(model, recipe), expected)) << "DAG " << seed;
  }
}

}  // namespace
}  // namespace millrace::test
