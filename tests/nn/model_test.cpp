#include <cmath>
#include <numeric>

#include <millrace/error.hpp>
#include <millrace/models.hpp>

#include "nn/network.hpp"
#include "nn/optimizer.hpp"
#include "support/networks.hpp"
#include "support/support.hpp"

namespace millrace {
namespace {

double deviation_of(const Tensor& tensor) {
  const std::span<const float> values = tensor.values<float>();
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   static_cast<double>(values.size()));
}

TEST(Models, ResNetsHaveTorchvisionsParameterCounts) {
  EXPECT_EQ(models::resnet18({}).parameter_count(), 11'689'512);
  EXPECT_EQ(models::resnet34({}).parameter_count(), 21'797'672);
  EXPECT_EQ(models::resnet50({}).parameter_count(), 25'557'032);
  EXPECT_EQ(models::resnet101({}).parameter_count(), 44'549'160);
  EXPECT_EQ(models::resnet152({}).parameter_count(), 60'192'808);
}

TEST(Models, WidthsSetTheSizes) {
  const models::Options options{.image_size = 4, .channels = 1, .classes = 3, .widths = {5, 7}};
  EXPECT_EQ(models::mlp(options).parameter_count(), 17 * 5 + 6 * 7 + 8 * 3);
  EXPECT_ERROR(models::cnn(options), InvalidArgument, "2 widths", "three");
  EXPECT_ERROR(models::resnet18(options), InvalidArgument, "widths");
  EXPECT_ERROR(models::by_name("vgg", {}), InvalidArgument, "vgg", "resnet50");
  EXPECT_ERROR(models::mlp({.classes = 0}), InvalidArgument, "0 classes");
}

TEST(Model, ShapesFollowPyTorchsFormulas) {
  Model model;
  const Value image = model.input("image", {11, 14, 3});
  const Value conv = model.conv2d(
      "conv", image, {.channels = 5, .kernel = {3, 5}, .stride = {2, 3}, .padding = {1, 0}});
  EXPECT_EQ(model.shape(conv), (Shape{6, 4, 5}));
  EXPECT_EQ(model.shape(model.max_pool("max", image)), (Shape{5, 7, 3}));
  EXPECT_EQ(model.shape(model.upsample("up", conv, {1, 3})), (Shape{6, 12, 5}));
  EXPECT_EQ(model.shape(model.concat("join", {conv, conv})), (Shape{6, 4, 10}));
  EXPECT_EQ(model.shape(model.global_average_pool("average", conv)), (Shape{5}));
  EXPECT_EQ(model.shape(model.flatten("flat", conv)), (Shape{120}));
}

TEST(Model, AMistakeNamesTheLayerAndLeavesTheModelUsable) {
  Model model;
  const Value image = model.input("image", {4, 4, 3});
  const Value flat = model.flatten("flat", image);
  const Value labels = model.labels("labels");
  EXPECT_ERROR(model.conv2d("c", image, {.channels = 2, .kernel = 5}), InvalidArgument, "'c'",
               "5x5");
  EXPECT_ERROR(model.conv2d("c", image, {.channels = 2, .stride = 0}), InvalidArgument, "stride");
  EXPECT_ERROR(model.conv2d("c", image, {}), InvalidArgument, "channels");
  EXPECT_ERROR(model.conv2d("c", flat, {.channels = 2}), InvalidArgument, "[48]", "image");
  EXPECT_ERROR(model.linear("l", flat, {}), InvalidArgument, "features");
  EXPECT_ERROR(model.relu("flat", image), InvalidArgument, "taken");
  EXPECT_ERROR(model.relu("r", Value{}), InvalidArgument, "this model");
  EXPECT_ERROR(model.relu("r", labels), InvalidArgument, "labels", "only a loss");
  EXPECT_ERROR(model.add("a", image, flat), InvalidArgument, "[4, 4, 3]", "[48]");
  EXPECT_ERROR(model.concat("j", {image, flat}), InvalidArgument, "last sizes");
  EXPECT_ERROR(model.dropout("d", flat, 1), InvalidArgument, "probability");
  EXPECT_ERROR(model.max_pool("p", image, {.padding = 2}), InvalidArgument, "half");
  EXPECT_ERROR(model.upsample("u", image, 1 << 20), InvalidArgument, "2^31");
  EXPECT_ERROR(model.batch_norm("b", flat, {.epsilon = 0}), InvalidArgument, "epsilon");
  EXPECT_ERROR(model.input("i", {0}), InvalidArgument, "field 'i'");
  EXPECT_ERROR(model.input("i", {3}, {.mean = {1, 2}}), InvalidArgument, "3 channels");
  EXPECT_ERROR(model.cross_entropy(flat, image), InvalidArgument, "no target");
  EXPECT_ERROR(model.mse(flat, model.target("y", {3})), InvalidArgument, "needs [48]");
  EXPECT_ERROR(model.output("out", image), InvalidArgument, "field");
  EXPECT_EQ(model.shape(model.conv2d("c", image, {.channels = 2})), (Shape{2, 2, 2}));
}

TEST(InitialWeights, FollowPyTorchsDistributions) {
  Model model;
  Value x = model.conv2d("plain", model.input("x", {5, 5, 32}), {.channels = 64});
  x = model.conv2d("resnet", x, {.channels = 128, .fan_out_init = true});
  model.linear("fc", model.batch_norm("bn", x), {.features = 500});
  const TensorMap weights = initial_weights(model, 7);
  // A uniform distribution on +-b has the deviation b / sqrt(3).
  EXPECT_NEAR(deviation_of(weights.at("plain.weight")) * std::sqrt(3 * 32 * 9), 1, 0.02);
  EXPECT_NEAR(deviation_of(weights.at("fc.weight")) * std::sqrt(3 * 128), 1, 0.02);
  EXPECT_NEAR(deviation_of(weights.at("fc.bias")) * std::sqrt(3 * 128), 1, 0.1);
  EXPECT_NEAR(deviation_of(weights.at("resnet.weight")) / std::sqrt(2.0 / (128 * 9)), 1, 0.02);
  EXPECT_EQ(deviation_of(weights.at("bn.weight")), 1);
  EXPECT_EQ(deviation_of(weights.at("bn.running_mean")), 0);
  EXPECT_EQ(weights.at("plain.weight").shape(), (Shape{64, 32, 3, 3}));
  EXPECT_TRUE(test::same_bits(weights, initial_weights(model, 7)));
  EXPECT_FALSE(test::same_bits(weights, initial_weights(model, 8)));
}

TEST(Fusion, ResNet50RunsAsConvolutionsAndFusedBatchNorms) {
  const nn::Network network = nn::fuse(models::resnet50({}).network(), Precision::fp32);
  int absorbed = 0;
  for (const nn::Node& node : network.nodes) {
    absorbed += static_cast<int>(node.absorbed.size());
  }
  EXPECT_EQ(network.indices(nn::NodeKind::layer).size(), 53 + 53 + 3);
  EXPECT_EQ(absorbed, 49 + 16);  // Every ReLU and every residual add.
}

TEST(Fusion, KeepsAValueThatOthersRead) {
  Model model;
  const Value normalised = model.batch_norm("bn", model.input("x", {3}));
  model.output("before", normalised);
  model.output("after", model.relu("relu", normalised));
  EXPECT_EQ(nn::fuse(model.network(), Precision::fp32).indices(nn::NodeKind::layer).size(), 2);
}

TEST(Fusion, PadsTheStemForTensorCoresAlone) {
  const Model model = test::small_resnet();
  EXPECT_EQ(nn::fuse(model.network(), Precision::fp32).nodes[0].shape().back(), 3);
  EXPECT_EQ(nn::fuse(model.network(), Precision::bf16).nodes[0].shape().back(), 8);
}

TEST(Fusion, RefusesAnUnusedLayer) {
  Model model = test::chain(2);
  model.relu("stray", Value{1});
  EXPECT_ERROR(nn::fuse(model.network(), Precision::fp32), InvalidArgument, "stray");
}

TEST(LearningRate, CosineRunsFromTheRateToTheFinalOne) {
  const auto rate = [](std::int64_t step) {
    return nn::learning_rate(Sgd{.lr = 0.5}, CosineRate{10, 0.1}, step);
  };
  EXPECT_DOUBLE_EQ(rate(1), 0.5);
  EXPECT_DOUBLE_EQ(rate(6), 0.3);
  EXPECT_DOUBLE_EQ(rate(11), 0.1);
  EXPECT_DOUBLE_EQ(rate(50), 0.1);
}

TEST(Optimizer, RefusesWhatPyTorchRefuses) {
  EXPECT_ERROR(nn::require_valid(Adam{.lr = -1}, {}), InvalidArgument, "learning rate");
  EXPECT_ERROR(nn::require_valid(AdamW{.beta2 = 1}, {}), InvalidArgument, "second beta");
  EXPECT_ERROR(nn::require_valid(Sgd{.momentum = NAN}, {}), InvalidArgument, "momentum");
  EXPECT_ERROR(nn::require_valid(Sgd{}, CosineRate{}), InvalidArgument, "steps");
}

}  // namespace
}  // namespace millrace
