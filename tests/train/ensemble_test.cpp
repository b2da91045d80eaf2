#include <cmath>

#include <millrace/ensemble.hpp>
#include <millrace/models.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

/// On `groups` times the devices of one member.
Ensemble make_ensemble(const Model& model, const Recipe& recipe, int members, int groups) {
  const Plan planned = plan(model, recipe.plan);
  const Plan wide = plan(chain(1), {.replicas = groups * planned.device_count()});
  return {planned, devices_for(wide), members, recipe.optimizer, recipe.options};
}

void expect_members_as_alone(const Model& model, Recipe recipe, int members, int groups) {
  Ensemble ensemble = make_ensemble(model, recipe, members, groups);
  for (int step = 0; step < recipe.steps; ++step) {
    ensemble.step(views_of(random_batch(model, recipe.plan.batch, step)));
  }
  for (int member = 0; member < members; ++member, ++recipe.options.seed) {
    EXPECT_TRUE(same_bits(ensemble.member(member).weights(), train(model, recipe))) << member;
  }
  EXPECT_FALSE(same_bits(ensemble.member(0).weights(), ensemble.member(1).weights()));
}

/// One linear layer from two inputs to two outputs.
Model two_by_two(models::Loss loss) {
  Model model;
  const Value y = model.linear("fc", model.input("x", {2}), {.features = 2, .bias = false});
  model.output("y", y);
  if (loss == models::Loss::mse) {
    model.mse(y, model.labels("labels"));
  } else {
    model.cross_entropy(y, model.labels("labels"));
  }
  return model;
}

/// Scores the row (1, 0) with the label 1, on members whose outputs for it are given.
EnsembleEvaluation score_outputs(models::Loss loss,
                                 const std::vector<std::array<float, 2>>& outputs) {
  Ensemble ensemble =
      make_ensemble(two_by_two(loss), {{.batch = 2}}, static_cast<int>(outputs.size()), 1);
  for (int member = 0; member < ensemble.size(); ++member) {
    const std::array<float, 4> weight{outputs[member][0], 0, outputs[member][1], 0};
    ensemble.member(member).set_weights(
        {{"fc.weight", Tensor(TensorView{weight.data(), DType::float32, {2, 2}})}});
  }
  const std::array<float, 2> x{1, 0};
  const std::int64_t label = 1;
  return ensemble.evaluate(
      {{"x", {x.data(), DType::float32, {1, 2}}}, {"labels", {&label, DType::int64, {1}}}});
}

TEST_F(Training, EachMemberOfAnEnsembleHasTheBitsOfThatModelTrainedAlone) {
  expect_members_as_alone(small_resnet(),
                          {{.batch = 5, .micro_batches = 2},
                           Adam{.lr = 0.01},
                           {.seed = 7, .rate_schedule = CosineRate{5}, .clip_grad_norm = 0.5},
                           5},
                          3, 2);
}

TEST_F(Training, MembersMayBePipelinesOfAnyModel) {
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    const Model model = random_dag(seed);
    expect_members_as_alone(
        model, {{.split_before = random_cuts(model, 1, seed), .batch = 7, .micro_batches = 3}}, 2,
        2);
  }
}

TEST_F(Replicas, MembersMayHaveReplicas) {
  expect_members_as_alone(chain(3), {{.replicas = 2, .batch = 5}}, 2, 1);
}

TEST_F(Training, CrossEntropyAveragesProbabilitiesAndNotLogits) {
  // The mean logits would choose class 0, for the first member's sake.
  const EnsembleEvaluation scores =
      score_outputs(models::Loss::cross_entropy, {{{20, 0}}, {{0, 2}}, {{0, 2}}});
  const double right = (1 / (1 + std::exp(20.0)) + 2 / (1 + std::exp(-2.0))) / 3;
  EXPECT_NEAR(scores.average.outputs.at("y").values<float>()[1], right, 1e-7);
  EXPECT_NEAR(scores.average.loss, -std::log(right), 1e-12);
  EXPECT_EQ(scores.average.correct, 1);
  EXPECT_EQ(scores.average.total, 1);
  EXPECT_EQ(scores.members[0].correct, 0);
  EXPECT_NEAR(scores.members[1].loss, std::log1p(std::exp(-2.0)), 1e-6);
}

TEST_F(Training, TheAveragedLossIsFiniteWhereEveryProbabilityUnderflows) {
  EXPECT_NEAR(score_outputs(models::Loss::cross_entropy, {{{1000, 0}}, {{2000, 0}}}).average.loss,
              1000 + std::log(2.0), 1e-9);
}

TEST_F(Training, MeanSquaredErrorAveragesOutputs) {
  const Evaluation average = score_outputs(models::Loss::mse, {{{20, 0}}, {{0, 4}}}).average;
  EXPECT_EQ(average.outputs.at("y").values<float>()[0], 10);
  EXPECT_DOUBLE_EQ(average.loss, (10 * 10 + 1 * 1) / 2.0);
  EXPECT_EQ(average.correct, 0);
}

TEST_F(Training, AnEnsembleOfOneScoresLikeItsMember) {
  for (const Model& model : {unet(), two_input_regressor()}) {
    Ensemble ensemble = make_ensemble(model, {{.batch = 2}}, 1, 1);
    const TensorMap rows = random_batch(model, 5, 0);
    const Evaluation alone = ensemble.member(0).evaluate(views_of(rows));
    const Evaluation average = ensemble.evaluate(views_of(rows)).average;
    EXPECT_NEAR(average.loss, alone.loss, 1e-6 * alone.loss);
    EXPECT_EQ(average.correct, alone.correct);
    EXPECT_EQ(average.total, alone.total);
    EXPECT_TRUE(same_bits(ensemble.predict(views_of(rows)), average.outputs));
    EXPECT_EQ(ensemble.evaluate(views_of(random_batch(model, 0, 0))).average.loss, 0);
  }
}

TEST_F(Training, TheMemberWhoseLossIsNotFiniteIsNamedAndTheOthersSurvive) {
  const Model model = chain(1);
  Ensemble ensemble = make_ensemble(model, {{.batch = 2}, Sgd{}, {.seed = 10}}, 3, 2);
  TensorMap weights = ensemble.member(1).weights();
  weights.at("fc0.weight").values<float>()[0] = NAN;
  ensemble.member(1).set_weights(weights);
  const TensorMap batch = random_batch(model, 2, 0);
  const auto train_on = [&] {
    for (int step = 0; step < 4; ++step) {
      ensemble.step(views_of(batch));
    }
  };
  EXPECT_ERROR(train_on(), NumericError, "member 1 (seed 11", "step 1");
  const std::int64_t steps = ensemble.member(0).steps();
  EXPECT_ERROR(train_on(), NumericError, "member 1 (seed 11");
  EXPECT_EQ(ensemble.member(0).steps(), steps);
  EXPECT_ERROR(ensemble.evaluate(views_of(batch)), NumericError, "member 1");
  EXPECT_TRUE(std::isfinite(ensemble.member(0).evaluate(views_of(batch)).loss));
}

TEST_F(Training, AnEnsembleRefusesWhatDoesNotFitAndGoesOn) {
  const Model model = chain(2);
  const Plan two_stages = plan(model, {.stages = 2, .batch = 2});
  const Devices devices = devices_for(two_stages);
  EXPECT_ERROR(Ensemble(two_stages, devices, 0), InvalidArgument, "0 members");
  EXPECT_ERROR(Ensemble(two_stages, devices.slice(0, 1), 2), InvalidArgument, "multiple of 2");
  Ensemble ensemble(two_stages, devices, 2);
  EXPECT_ERROR(ensemble.member(2), InvalidArgument, "0 to 1");
  EXPECT_ERROR(ensemble.step(views_of(random_batch(model, 3, 0))), DataError, "3 rows");
  EXPECT_EQ(ensemble.step(views_of(random_batch(model, 2, 0))).at(1).index(), 1);

  ensemble = make_ensemble(model, {{.batch = 2, .inference_only = true}}, 2, 1);
  EXPECT_ERROR(ensemble.step(views_of(random_batch(model, 2, 0))), InvalidArgument, "inference");
}

TEST_F(Training, ALossThatReadsNoOutputCannotBeAveraged) {
  Model model;
  const Value hidden = model.linear("hidden", model.input("x", {2}), {.features = 3});
  model.cross_entropy(hidden, model.labels("labels"));
  model.output("y", model.relu("relu", hidden));
  Ensemble ensemble = make_ensemble(model, {{.batch = 2}}, 2, 1);
  EXPECT_ERROR(ensemble.evaluate(views_of(random_batch(model, 2, 0))), InvalidArgument, "hidden",
               "Model::output");
}

}  // namespace
}  // namespace millrace::test
