#include <algorithm>
#include <array>
#include <cmath>

#include "cli/fixture.hpp"

namespace millrace::test {
namespace {

class Eval : public Program {
 protected:
  /// An MLP for `write_rows`, as PyTorch would save it: no metadata. Its logits are the pixels
  /// `kPicked` of a channels-first image, after a ReLU.
  void write_picking_weights(const std::string& name) const {
    Tensor first(DType::float32, {3, 48});
    Tensor second(DType::float32, {3, 3});
    for (int i = 0; i < 3; ++i) {
      first.values<float>()[i * 48 + kPicked[i]] = 1;
      second.values<float>()[i * 3 + i] = 1;
    }
    const Tensor bias(DType::float32, {3});
    write_safetensors(
        folder / name,
        {{{"fc1.weight", first}, {"fc1.bias", bias}, {"fc2.weight", second}, {"fc2.bias", bias}}});
  }

  static constexpr std::array<int, 3> kPicked{1, 7, 40};
};

TEST_F(Eval, GivesTheLogitsAndTheLossOfAFormula) {
  const Tensor images = write_rows("rows", 11).tensors.at("images");
  write_picking_weights("w");
  const Json result =
      json_of("eval --model mlp --weights w --data rows --batch 4 --stages 2 --save-outputs out");
  const Tensor logits = read_safetensors(folder / "out").tensors.at("logits");
  ASSERT_EQ(logits.shape(), (Shape{11, 3}));

  double loss = 0;
  int correct = 0;
  for (int row = 0; row < 11; ++row) {
    std::array<double, 3> expected{};
    double sum = 0;
    for (int i = 0; i < 3; ++i) {
      expected[i] = std::max(images.values<float>()[row * 48 + kPicked[i]], 0.0F);
      sum += std::exp(expected[i]);
      EXPECT_EQ(logits.values<float>()[row * 3 + i], expected[i]);
    }
    loss += (std::log(sum) - expected[row % 3]) / 11;
    correct += std::max_element(expected.begin(), expected.end()) == &expected[row % 3] ? 1 : 0;
  }
  EXPECT_NEAR(result.at("loss"), loss, 1e-6);
  EXPECT_EQ(result.at("correct"), correct);
  EXPECT_EQ(result.at("total"), 11);
  EXPECT_EQ(result.at("accuracy"), correct / 11.0);
  EXPECT_EQ(result.at("settings").at("widths"), Json({3}));
}

TEST_F(Eval, TakesTheModelAndTheNormalisationFromTheWeights) {
  write_idx("idx/train", 16);
  write_idx("idx/t10k", 5);
  const Json trained =
      json_of("train --model cnn --widths 3,4,5 --classes 6 --data idx --batch 8 --save w");
  write_idx("idx/train", 16, 30);
  const Json scored = json_of("eval --weights w --data idx --batch 8");
  EXPECT_EQ(scored.at("loss"), trained.at("eval").at("loss"));
  EXPECT_EQ(scored.at("total"), 5);
  for (const char* key : {"model", "classes", "widths", "mean", "deviation"}) {
    EXPECT_EQ(scored.at("settings").at(key), trained.at("settings").at(key)) << key;
  }
  EXPECT_LT(scored.at("device_bytes")[0], trained.at("device_bytes")[0]);
  const Json synthetic = json_of("eval --weights w --data synthetic");
  EXPECT_EQ(synthetic.at("settings").at("image_size"), Json({4, 4}));
}

TEST_F(Eval, AsksForTheScaleOfFloatImagesIfTheWeightsKnowBytes) {
  write_rows("rows", 4);
  (void)json_of(
      "train --model mlp --image-size 4x6 --channels 2 --data synthetic --steps 0 --save w");
  expect_refusal("eval --weights w --data rows", {"trained on uint8 images", "--mean"});
  EXPECT_EQ(json_of("eval --weights w --data rows --mean 0 --deviation 1").at("total"), 4);
}

TEST_F(Eval, RefusesWeightsThatDoNotFit) {
  write_rows("rows", 4);
  write_picking_weights("foreign");
  expect_refusal("eval --model mlp --data rows", {"--weights"});
  expect_refusal("eval --weights foreign --data rows", {"add --model"});
  expect_refusal("eval --weights foreign --model cnn --data rows", {"'foreign'", "conv1.weight"});
  expect_refusal("eval --weights foreign --model mlp --data rows --classes 4",
                 {"3 classes in its fc2, not 4"});
  expect_refusal("eval --weights foreign --model mlp --data rows --save-outputs no/out",
                 {"cannot write 'no/out'"});

  (void)json_of("train" + small_cnn + "--steps 0 --save w");
  expect_refusal("eval --weights w --model mlp --data synthetic", {"weights of cnn, not of mlp"});
  expect_refusal("eval --weights w --data rows", {"[4, 6, 2]", "[8, 8, 1]"});
  Safetensors weights = read_safetensors(folder / "w");
  weights.metadata.at("millrace.image_size") = "large";
  write_safetensors(folder / "w", weights);
  expect_refusal("eval --weights w --data synthetic", {"metadata of 'w' is damaged", "'large'"});
  weights.metadata.at("millrace.format_version") = "2";
  write_safetensors(folder / "w", weights);
  expect_refusal("eval --weights w --data synthetic", {"version 2", "upgrade"});
}

TEST_F(Eval, ALossThatIsNotFiniteIsAFailure) {
  Safetensors rows = write_rows("rows", 8);
  rows.tensors.at("images").values<float>()[5 * 48 + 1] = INFINITY;
  write_safetensors(folder / "rows", rows);
  write_picking_weights("w");
  const Finished finished = run("eval --model mlp --weights w --data rows --batch 4 --json");
  EXPECT_EQ(finished.status, 1);
  EXPECT_EQ(finished.out, "");
  EXPECT_THAT(finished.err, HasSubstr("not finite"));
}

}  // namespace
}  // namespace millrace::test
