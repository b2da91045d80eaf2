// Weights as other programs save them.

#include "cli/fixture.hpp"
#include "data/image_files.hpp"

namespace millrace::test {
namespace {

class ForeignWeights : public Program {
 protected:
  ForeignWeights() {
    write_idx("idx/train", 16);
    (void)json_of("train --model cnn --widths 4,4,8 --data idx --batch 8 --save own");
    tensors = read_safetensors(folder / "own").tensors;
    write_safetensors(folder / "plain", {tensors});
  }

  [[nodiscard]] TensorMap under(const std::string& prefix) const {
    TensorMap renamed;
    for (const auto& [name, tensor] : tensors) {
      renamed[prefix + name] = tensor;
    }
    return renamed;
  }

  /// Standard error, from a run that must score as the plain file does.
  std::string notes_of_same_score(const std::string& weights) const {
    const Finished finished = run(eval + weights + " --json");
    EXPECT_EQ(finished.status, 0) << finished.err;
    EXPECT_EQ(Json::parse(finished.out).at("loss"), json_of(eval + "plain").at("loss"));
    return finished.err;
  }

  TensorMap tensors;
  const std::string eval = "eval --model cnn --data idx --weights ";
};

TEST_F(ForeignWeights, APrefixAndStrayTensorsOfAnyTypeAreLeftOutAndNamed) {
  TensorMap saved = under("model.backbone.");
  saved["epoch"] = Tensor(DType::int64, {});
  saved["mask"] = Tensor(DType::uint8, {3});
  write_safetensors(folder / "w", {saved});
  std::string file = read_file(folder / "w");
  write_file(folder / "w", file.replace(file.find("\"U8\""), 4, "\"I8\""));
  const std::string notes = notes_of_same_score("w");
  EXPECT_THAT(notes, HasSubstr("without their prefix 'model.backbone.'"));
  EXPECT_THAT(notes, HasSubstr("'mask' as I8"));
  EXPECT_THAT(notes, HasSubstr("also hold epoch"));
}

TEST_F(ForeignWeights, ALargerModelOrTwoCopiesAreRefused) {
  TensorMap saved = tensors;
  saved["conv3.weight"] = tensors.at("conv2.weight");
  write_safetensors(folder / "w", {saved});
  expect_refusal(eval + "w", {"Extra: conv3.weight"});
  saved = under("student.");
  saved.merge(under("teacher."));
  write_safetensors(folder / "w", {saved});
  expect_refusal(eval + "w", {"twice", "'student.' and 'teacher.'"});
}

TEST_F(ForeignWeights, OtherNamesForTheSameShapesAreSaidToBeThat) {
  TensorMap saved;
  for (const auto& [name, tensor] : tensors) {
    saved["encoder_" + name] = tensor;
  }
  write_safetensors(folder / "w", {saved});
  expect_refusal(eval + "w --widths 4,4,8", {"only their names differ", "encoder_bn1.bias"});
}

TEST_F(ForeignWeights, ShardsLoadFromTheirIndexOrFolder) {
  std::map<std::string, TensorMap> shards;
  Json index;
  for (const auto& [name, tensor] : tensors) {
    const std::string shard = name < "conv2" ? "1-of-2.safetensors" : "2-of-2.safetensors";
    shards[shard][name] = tensor;
    index["weight_map"][name] = shard;
  }
  write_file(folder / "hub/model.safetensors.index.json", "\xEF\xBB\xBF" + index.dump(2));
  for (const auto& [name, part] : shards) {
    write_safetensors(folder / "hub/" + name, {part});
  }
  notes_of_same_score("hub");
  notes_of_same_score("hub/model.safetensors.index.json");
  expect_refusal(
      "train --model cnn --data idx --batch 8 --weights hub --save hub/1-of-2.safetensors",
      {"the file of --weights"});
  index["weight_map"]["fc1.bias"] = "../plain";
  write_file(folder / "hub/model.safetensors.index.json", index.dump());
  expect_refusal(eval + "hub", {"in another folder"});
}

TEST_F(ForeignWeights, RgbWeightsTrainOnGreyDataInAnyFormat) {
  (void)json_of(
      "train --model cnn --widths 4,4,8 --data synthetic --image-size 4 --channels 3 "
      "--steps 0 --save rgb");
  write_safetensors(folder / "floats", {{{"images", Tensor(DType::float32, {8, 1, 4, 4})},
                                         {"labels", Tensor(DType::int64, {8})}}});
  for (const std::string data : {"idx", "floats"}) {
    EXPECT_EQ(json_of("train --weights rgb --batch 8 --data " + data).at("settings").at("channels"),
              3);
  }
  expect_refusal("eval --weights rgb --data floats", {"scale is unknown", "--mean"});
}

/// Class `i` has a bright pixel `i`, and output `i` is that pixel.
TEST_F(ForeignWeights, NumberedClassesNeedTheirOrder) {
  Tensor identity(DType::float32, {12, 12});
  std::string names;
  for (int i = 0; i < 12; ++i) {
    identity.values<float>()[13 * i] = 1;
    Picture picture = plain_picture(1, 12, {0});
    picture.pixels[i] = 255;
    write_file(folder / "digits/" + std::to_string(i) + "/0.png", png_contents(picture));
    names += std::to_string(i) + "\r\n";
  }
  const Tensor zeros(DType::float32, {12});
  write_safetensors(folder / "w", {{{"fc1.weight", identity},
                                    {"fc1.bias", zeros},
                                    {"fc2.weight", identity},
                                    {"fc2.bias", zeros}}});
  write_file(folder / "names.txt", "\xEF\xBB\xBF" + names);
  const std::string score = "eval --model mlp --weights w --channels 1 --data digits ";
  expect_refusal(score, {"'11' comes before '2' as text", "--class-names"});
  EXPECT_EQ(json_of(score + "--class-names 0,1,2,3,4,5,6,7,8,9,10,11").at("correct"), 12);
  std::filesystem::remove_all(folder / "digits/0");
  expect_refusal(score, {"has only 11", "--class-names"});
  EXPECT_EQ(json_of(score + "--class-names names.txt").at("correct"), 11);
  expect_refusal(score + "--class-names nmes.txt", {"neither a file nor a list"});
}

}  // namespace
}  // namespace millrace::test
