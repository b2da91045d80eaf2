// Resuming, on every kind of device.

#include <random>

#include <millrace/checkpoint.hpp>
#include <millrace/ensemble.hpp>
#include <millrace/safetensors.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

/// 28 images for small_resnet, each mirrored and dimmed anew in each epoch.
class AugmentedRows final : public Dataset {
 public:
  [[nodiscard]] std::int64_t rows() const override { return 28; }
  [[nodiscard]] std::vector<Field> fields() const override { return small_resnet().fields(); }
  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    std::mt19937_64 pixels(request.row);
    for (std::byte& pixel : destinations[0]) {
      pixel = static_cast<std::byte>(pixels() % (128 + request.random_key % 128));
    }
    if (request.random_key % 2 == 1) {
      std::reverse(destinations[0].begin(), destinations[0].end());
    }
    *reinterpret_cast<std::int64_t*>(destinations[1].data()) = request.row % 4;
  }
};

struct Leg {
  std::vector<double> losses;
  TensorMap state;  ///< All the tensors of its checkpoint.
};

/// Trains up to step `until`, from the checkpoint `from` if there is one, and saves to `to`.
Leg run_leg(const Recipe& recipe, const std::string& from, int until, const std::string& to) {
  Trainer trainer = make_trainer(small_resnet(), recipe);
  Loader loader(std::make_shared<AugmentedRows>(), {.batch = recipe.plan.batch, .seed = 3});
  if (!from.empty()) {
    loader.seek(load_checkpoint(trainer, from).position);
  }
  Leg leg;
  while (trainer.steps() < until) {
    leg.losses.push_back(trainer.step(loader.next()).loss());
  }
  save_checkpoint(trainer, to, {.position = loader.position()});
  leg.state = read_safetensors(to).tensors;
  return leg;
}

Recipe recipe_on(PlanOptions options, const Optimizer& optimizer = AdamW{.lr = 0.01}) {
  options.batch = 8;
  options.micro_batches = options.micro_batches > 0 ? options.micro_batches : 2;
  options.bucket_bytes = 512;
  return {options,
          optimizer,
          {.seed = 7, .rate_schedule = CosineRate{.steps = 10}, .clip_grad_norm = 0.5}};
}

/// An epoch has three steps, so the stop falls inside the second.
void expect_exact_resumption(const Recipe& first, const std::vector<Recipe>& seconds) {
  const TemporaryFolder folder;
  const Leg whole = run_leg(first, "", 10, folder.file("whole"));
  run_leg(first, "", 4, folder.file("four"));
  EXPECT_EQ(read_checkpoint_info(folder.file("four")).position, (LoaderPosition{1, 8}));
  for (const Recipe& second : seconds) {
    const Leg rest = run_leg(second, folder.file("four"), 10, folder.file("ten"));
    EXPECT_EQ(rest.losses, std::vector(whole.losses.begin() + 4, whole.losses.end()));
    EXPECT_TRUE(same_bits(rest.state, whole.state));
  }
}

TEST_F(Training, TenStepsEqualFourAStopAndSixMoreAlsoOnAnotherCut) {
  Recipe forgetful = recipe_on({.stages = 2, .schedule = "zb-v"}, AdamW{});
  forgetful.options = {};  // The checkpoint has the rate, its schedule, the clipping and the seed.
  expect_exact_resumption(recipe_on({.stages = 2}),
                          {recipe_on({.stages = 2}), recipe_on({}), forgetful,
                           recipe_on({.split_before = {"block.second", "fc"}, .recompute = true})});
}

TEST_F(Training, SgdResumesExactlyWithAndWithoutMomentum) {
  for (const Sgd& sgd : {Sgd{.lr = 0.1, .momentum = 0.9}, Sgd{.lr = 0.1}}) {
    const int states = state_count(sgd);
    expect_exact_resumption(recipe_on({}, sgd),
                            {recipe_on({.stages = 2, .optimizer_states = states}, sgd)});
  }
}

TEST_F(Training, Bf16ResumesExactly) {
  const std::vector<Precision> precisions = devices_for(plan(chain(1))).info(0).precisions;
  if (std::count(precisions.begin(), precisions.end(), Precision::bf16) == 0) {
    GTEST_SKIP() << "this device has no bf16";
  }
  expect_exact_resumption(recipe_on({.precision = Precision::bf16}),
                          {recipe_on({.stages = 2, .precision = Precision::bf16})});
}

TEST_F(Replicas, ResumeExactlyWhetherOrNotTheOptimizerIsSharded) {
  const std::vector<ParameterGroup> frozen{{.names = {"stem"}, .frozen = true}};
  for (const auto& groups : {std::vector<ParameterGroup>(), frozen}) {
    const auto on = [&](int stages, bool sharded) {
      Recipe recipe = recipe_on({.stages = stages,
                                 .replicas = 2,
                                 .shard_optimizer = sharded,
                                 .parameter_groups = groups});
      recipe.options.clip_grad_norm = 0;  // Shares sum the norm in another order.
      return recipe;
    };
    expect_exact_resumption(on(2, true), {on(1, true), on(1, false)});
  }
}

TEST_F(Replicas, ASaveOnFourStagesByTwoLoadsOnTwoByOne) {
  const TemporaryFolder folder;
  const Leg plain = run_leg(recipe_on({.stages = 4, .replicas = 2}), "", 3, folder.file("plain"));
  const Leg sharded = run_leg(recipe_on({.stages = 4, .replicas = 2, .shard_optimizer = true}), "",
                              3, folder.file("sharded"));
  EXPECT_TRUE(all_close(sharded.state, plain.state, 1e-5));
  for (const auto& [name, leg] : {std::pair{"plain", plain}, {"sharded", sharded}}) {
    const Leg loaded =
        run_leg(recipe_on({.stages = 2}), folder.file(name), 3, folder.file("again"));
    EXPECT_TRUE(same_bits(loaded.state, leg.state)) << name;
  }
}

// After one step Adam has m = (1 - beta1) g and v = (1 - beta2) g^2.
TEST_F(Replicas, ASaveHoldsTheMomentsInTheGradientsLayoutAndDisturbsNothing) {
  const TemporaryFolder folder;
  const Model model = small_resnet();
  const Recipe recipe{{.replicas = 2, .batch = 8, .shard_optimizer = true, .bucket_bytes = 512}};
  TensorMap expected;
  for (const auto& [name, gradient] : first_gradients(model, recipe)) {
    const std::span<const float> g = gradient.values<float>();
    const auto m = (expected["optimizer/exp_avg/" + name] = gradient).values<float>();
    const auto v = (expected["optimizer/exp_avg_sq/" + name] = gradient).values<float>();
    std::transform(g.begin(), g.end(), m.begin(), [](float x) { return 0.1F * x; });
    std::transform(g.begin(), g.end(), v.begin(), [](float x) { return 0.001F * x * x; });
  }
  Trainer trainer = make_trainer(model, recipe);
  trainer.step(views_of(random_batch(model, 8, 0)));
  save_checkpoint(trainer, folder.file("one"));
  expected.merge(trainer.weights());
  EXPECT_TRUE(all_close(read_safetensors(folder.file("one")).tensors, expected, 1e-6));

  trainer.step(views_of(random_batch(model, 8, 1)));
  EXPECT_TRUE(same_bits(trainer.weights(), train(model, recipe)));
}

TEST_F(Training, RandomModelsResumeExactlyOnRandomCutsInATrainerThatHasRunOn) {
  const TemporaryFolder folder;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const Model model = random_dag(seed);
    const auto on = [&](std::uint64_t cut) {
      return Recipe{
          {.split_before = random_cuts(model, 1 + cut % 2, cut), .batch = 4, .micro_batches = 2}};
    };
    Trainer first = make_trainer(model, on(seed));
    first.step(views_of(random_batch(model, 4, 0)));
    save_checkpoint(first, folder.file("one"));
    Trainer second = make_trainer(model, on(seed + 101));
    second.step(views_of(random_batch(model, 4, 8)));
    second.step(views_of(random_batch(model, 4, 9)));
    load_checkpoint(second, folder.file("one"));
    for (Trainer* trainer : {&first, &second}) {
      EXPECT_EQ(trainer->step(views_of(random_batch(model, 4, 1))).index(), 2);
    }
    EXPECT_TRUE(same_bits(second.weights(), first.weights())) << "seed " << seed;
  }
}

TEST_F(Training, AnEnsembleResumesExactly) {
  const TemporaryFolder folder;
  const Model model = small_resnet();
  const auto make = [&](int stages, int members, std::uint64_t seed) {
    const Plan planned = plan(model, {.stages = stages, .batch = 4, .micro_batches = 2});
    return Ensemble(planned, devices_for(planned), members, Adam{.lr = 0.01}, {.seed = seed});
  };
  Ensemble first = make(1, 2, 5);
  first.step(views_of(random_batch(model, 4, 0)));
  save_checkpoint(first, folder.file("one"));
  EXPECT_TRUE(same_bits(read_weights(folder.file("one")).models.at(1), first.member(1).weights()));

  Ensemble second = make(2, 2, 0);
  EXPECT_EQ(load_checkpoint(second, folder.file("one")).members, 2);
  first.step(views_of(random_batch(model, 4, 1)));
  second.step(views_of(random_batch(model, 4, 1)));
  for (int member = 0; member < 2; ++member) {
    EXPECT_TRUE(same_bits(second.member(member).weights(), first.member(member).weights()));
  }
  Ensemble larger = make(1, 3, 0);
  EXPECT_ERROR(load_checkpoint(larger, folder.file("one")), DataError,
               "an ensemble of 2, not an ensemble of 3");
  EXPECT_ERROR(load_checkpoint(larger.member(0), folder.file("one")), DataError,
               "not a single model");
  EXPECT_ERROR(larger.member(0).load_weights(folder.file("one")), DataError, "read_weights");
}

/// As in PyTorch, whose Adam counts steps for each parameter: a first step moves every weight by
/// the learning rate, and the second follows from the formula.
TEST_F(Training, AThawedParameterStartsItsOwnBiasCorrection) {
  const TemporaryFolder folder;
  const Model model = chain(2);
  const TensorMap rows = random_batch(model, 4, 1);
  const Adam adam{.lr = 0.01, .epsilon = 1e-12};
  Trainer frozen = make_trainer(
      model, {{.batch = 4, .parameter_groups = {{.names = {"fc1"}, .frozen = true}}}, adam});
  for (int step = 0; step < 30; ++step) {
    frozen.step(views_of(rows));
  }
  save_checkpoint(frozen, folder.file("state"));
  std::vector<double> mean(frozen.weights().at("fc1.bias").shape()[0]);
  std::vector<double> square(mean.size());
  for (const int step : {1, 2}) {  // Each from a file, so the count is stored too.
    Trainer thawed = make_trainer(model, {{.stages = step, .batch = 4}, adam});
    load_checkpoint(thawed, folder.file("state"));
    const Tensor before = thawed.weights().at("fc1.bias");
    thawed.forward_backward(views_of(rows));
    const Tensor gradient = thawed.gradients().at("fc1.bias");
    thawed.update();
    const Tensor after = thawed.weights().at("fc1.bias");
    for (std::size_t i = 0; i < mean.size(); ++i) {
      const double g = gradient.values<float>()[i];
      mean[i] = 0.9 * mean[i] + 0.1 * g;
      square[i] = 0.999 * square[i] + 0.001 * g * g;
      const double moved = 0.01 * mean[i] / (1 - std::pow(0.9, step)) /
                           (std::sqrt(square[i] / (1 - std::pow(0.999, step))) + 1e-12);
      EXPECT_NEAR(before.values<float>()[i] - after.values<float>()[i], moved, 1e-6) << step;
    }
    save_checkpoint(thawed, folder.file("state"));
  }
}

}  // namespace
}  // namespace millrace::test
