#include <tuple>

#include "train/training.hpp"

namespace millrace::test {
namespace {

Recipe with_shards(Recipe recipe) {
  recipe.plan.shard_optimizer = true;
  return recipe;
}

TEST_F(Replicas, AShardedOptimizerTrainsToTheSameBits) {
  const std::vector<Precision> precisions = devices_for(plan(chain(1), {})).info(0).precisions;
  for (int seed = 0; seed < 4; ++seed) {
    const Model model = random_dag(seed);
    const Recipe recipe{{.split_before = random_cuts(model, seed % 2, seed),
                         .replicas = 2,
                         .batch = 9,
                         .micro_batches = 2,
                         .schedule = seed == 1 ? "zb-h1" : "1f1b",
                         .precision = seed < 2 ? Precision::fp32 : precisions.back(),
                         .bucket_bytes = seed == 0 ? 1 << 20 : 1500},
                        seed == 3 ? Optimizer(Sgd{0.1, 0.9}) : AdamW{.lr = 0.01},
                        {},
                        3};
    EXPECT_TRUE(same_bits(train(model, with_shards(recipe)), train(model, recipe))) << seed;
  }
}

TEST_F(Replicas, ShardsClipByOneNormAndAccumulate) {
  const Model model = chain(4, 21);
  const auto run = [&](const Recipe& recipe) {
    Trainer trainer = make_trainer(model, recipe);
    trainer.forward_backward(views_of(random_batch(model, 6, 0)));
    const StepResult result = trainer.forward_backward(views_of(random_batch(model, 6, 1)));
    trainer.clip_grad_norm(0.01);
    const TensorMap gradients = trainer.gradients();
    trainer.update();
    trainer.step(views_of(random_batch(model, 6, 2)));
    return std::tuple(result.gradient_norm().value_or(0), gradients, trainer.weights());
  };
  const auto [norm, gradients, weights] = run({{.batch = 6}, Sgd{1, 0.9}});
  ASSERT_GT(norm, 0.01);
  const bool three = std::string(kDeviceKind) == "cpu" || list_devices().size() > 3;
  for (const PlanOptions& options :
       {PlanOptions{.stages = 2, .replicas = 2, .batch = 6, .bucket_bytes = 1},
        PlanOptions{.replicas = three ? 3 : 2, .batch = 6}}) {
    const auto [own_norm, own_gradients, own_weights] = run(with_shards({options, Sgd{1, 0.9}}));
    EXPECT_NEAR(own_norm / norm, 1, 1e-6);
    EXPECT_TRUE(all_close(own_gradients, gradients, 1e-6));
    EXPECT_TRUE(all_close(own_weights, weights, 1e-6));
  }
}

TEST(Sharding, DividesTheOptimizersMemoryAmongTheReplicas) {
  const Model model = chain(3, 1000);
  const auto parameters = static_cast<double>(model.parameter_count());
  for (const int replicas : {2, 3, 8}) {
    const Plan planned = plan(model, {.replicas = replicas, .shard_optimizer = true});
    EXPECT_NEAR(static_cast<double>(planned.memory()[1].optimizer) / (8 * parameters / replicas), 1,
                0.01);
  }
}

}  // namespace
}  // namespace millrace::test
