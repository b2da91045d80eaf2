#include <cmath>

#include "custom/layers.hpp"

namespace millrace::test {
namespace {

using Edit = std::function<void(LayerDescription&)>;

TEST(Description, AWrongOneIsRefusedWithTheLayersName) {
  const std::vector<std::pair<Edit, std::string>> edits{
      {[](auto& own) { own.output = {}; }, "output's shape is empty"},
      {[](auto& own) { own.output = {-1}; }, "its output has the shape [-1]"},
      {[](auto& own) { own.statistics = own.parameters; }, "'rate' is empty or taken"},
      {[](auto& own) { own.parameters[0].shape = {0}; }, "'rate' has the shape [0]"},
      {[](auto& own) { own.parameters[0].initializer.value = NAN; }, "initialised with nan"},
      {[](auto& own) {
         own.saved = {Storage{{1 << 16, 1 << 16}}};
       },
       "a saved tensor has"},
      {[](auto& own) { own.workspace = Storage{{0}}; }, "its workspace has"},
      {[](auto& own) { own.flops.forward = -1; }, "costs -1 flops"},
      {[](auto& own) { own.support = {.cpu = false}; }, "supports no device"}};
  for (const auto& entry : edits) {
    EXPECT_ERROR(custom_model(entry.first), InvalidArgument, "layer 'grow1'", entry.second);
  }
}

TEST(Description, WrongOperandsAreRefusedAndChangeNothing) {
  Model model;
  const Value x = model.input("x", {2, 3});
  const Value labels = model.labels("labels");
  const Value y = model.layer("block.fc", growth(), {x});
  EXPECT_ERROR(model.layer("a", nullptr, {x}), InvalidArgument, "'a'", "null");
  EXPECT_ERROR(model.layer("a", gate(), {}), InvalidArgument, "'a'", "no input");
  EXPECT_ERROR(model.layer("a", gate(), {x}), InvalidArgument, "'a'", "a gate takes two inputs");
  EXPECT_ERROR(model.layer("a", growth(), {labels}), InvalidArgument, "only a loss may");
  EXPECT_ERROR(
      model.layer("block", growth([](auto& own) { own.parameters[0].name = "fc.rate"; }), {x}),
      InvalidArgument, "already has a tensor named 'block.fc.rate'");
  EXPECT_ERROR(model.loss(nullptr, y, labels), InvalidArgument, "loss(0)", "null");
  EXPECT_ERROR(model.loss(own_mse(), y, labels), InvalidArgument, "loss(0)", "takes a vector");
  EXPECT_ERROR(model.loss(own_mse(), y, labels, NAN), InvalidArgument, "weight is nan");
  EXPECT_EQ(model.parameter_count(), 1);
}

TEST(Description, StateOfAnyRankIsInitialisedSavedAndLoadedByName) {
  const Model model = custom_model([](LayerDescription& own) {
    own.statistics = {{"table", {2, 3, 4, 5, 50}, {Initializer::Kind::normal, 3}}};
  });
  TensorMap state = initial_weights(model, 1);
  EXPECT_EQ(state.size(), 15U);  // No counter of batches.
  EXPECT_EQ(state.at("gate0.bias").shape(), Shape{});
  EXPECT_EQ(state.at("gate0.bias").values<float>()[0], 0.25F);
  double squares = 0;
  for (const float value : state.at("grow1.table").values<float>()) {
    squares += value * value;
  }
  EXPECT_NEAR(std::sqrt(squares / 6000), 3, 0.1);

  const TemporaryFolder folder;
  Trainer saver(plan(model), open_devices("cpu:0"), Adam{}, {.seed = 1});
  saver.save_weights(folder.file("own.safetensors"));
  Trainer loader(plan(model, {.stages = 2}), open_devices("cpu:0,cpu:1"));
  loader.load_weights(folder.file("own.safetensors"));
  EXPECT_TRUE(same_bits(loader.weights(), state));
}

TEST(Description, AnUnsupportedPrecisionOrDeviceIsRefusedUpFront) {
  const Model model = custom_model([](auto& own) { own.support = {.cpu = false, .cuda = true}; });
  EXPECT_ERROR(plan(model, {.precision = Precision::bf16}), InvalidArgument, "'grow1'", "bf16");
  EXPECT_ERROR(Trainer(plan(model), open_devices("cpu:0")), InvalidArgument, "'grow1'", "cpu:0");
}

TEST(Description, TheCutFollowsTheStatedCost) {
  const Model costly = custom_model([](auto& own) { own.flops.weight_gradient = 1e9; });
  const std::vector<StageInfo> stages = plan(costly, {.stages = 3}).stages();
  EXPECT_EQ(stages[1].first_layer, "grow1");
  EXPECT_EQ(stages[1].last_layer, "grow1");
  EXPECT_GE(stages[1].flops_per_row, 1e9);
}

TEST(Description, ThePlanSetsAsideWhatItAsksFor) {
  constexpr std::int64_t kElements = 1 << 20;
  const Model scratchy = custom_model([](auto& own) { own.workspace = Storage{{kElements}}; });
  EXPECT_EQ(plan(scratchy, {.batch = 8}).memory()[0].workspace, 8 * kElements * 4);
  EXPECT_ERROR(plan(scratchy, {.batch = 8, .workspace_bytes = 8 << 20}), InvalidArgument, "32");

  const Model saving = custom_model([](auto& own) { own.saved = {{{kElements}, std::nullopt}}; });
  const auto bytes = [&](Precision precision) {
    return static_cast<double>(
        plan(saving, {.batch = 8, .precision = precision}).memory()[0].activations);
  };
  EXPECT_NEAR(bytes(Precision::fp32), 8 * kElements * 4, 1 << 14);
  EXPECT_NEAR(bytes(Precision::bf16), 8 * kElements * 2, 1 << 14);
}

}  // namespace
}  // namespace millrace::test
