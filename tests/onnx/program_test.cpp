#include <filesystem>

#include <millrace/onnx.hpp>

#include "cli/fixture.hpp"
#include "onnx/fixtures.hpp"

namespace millrace::test {
namespace {

class OnnxProgram : public Program {
 protected:
  OnnxProgram() { write_file(folder / "net.onnx", read_file(exported("old"))); }

  const std::string train = "train --model net.onnx --data synthetic --batch 8 ";
};

TEST_F(OnnxProgram, TrainsScoresAndExportsWithNothingElseToSay) {
  EXPECT_EQ(json_of(train + "--steps 3 --stages 2 --save w.safetensors")["settings"]["classes"], 3);
  EXPECT_EQ(run("export --weights w.safetensors --output out.onnx").status, 0);
  const Json scored = json_of("eval --weights w.safetensors --data synthetic");
  EXPECT_NEAR(json_of("eval --model out.onnx --data synthetic")["loss"], scored["loss"], 1e-6);
  const auto metadata = read_onnx(folder / "out.onnx").metadata;
  EXPECT_EQ(metadata.at("millrace.model"), "net.onnx");
  EXPECT_THAT(metadata.at("millrace.mean"), testing::StartsWith("0.498"));
  EXPECT_GT(json_of("plan --model net.onnx --stages 2 --gpu h100")["parameters"], 400);
}

TEST_F(OnnxProgram, ABuiltInModelIsExportedWithItsClassNames) {
  write_idx("data/train", 16);
  ASSERT_EQ(run("train --model cnn --data data --batch 8 --save w.safetensors").status, 0);
  Safetensors weights = read_safetensors(folder / "w.safetensors");
  weights.metadata["class_names"] = R"(["a","b","c","d"])";
  write_safetensors(folder / "w.safetensors", weights);
  for (int time = 0; time < 2; ++time) {  // It may replace an earlier export.
    ASSERT_EQ(run("export --weights w.safetensors --output out.onnx").status, 0);
  }
  EXPECT_EQ(read_onnx(folder / "out.onnx").metadata.at("class_names"), R"(["a","b","c","d"])");
  EXPECT_NEAR(json_of("eval --model out.onnx --data data")["loss"],
              json_of("eval --weights w.safetensors --data data")["loss"], 1e-6);
}

TEST_F(OnnxProgram, ANewClassifierSurvivesSavingAndResuming) {
  expect_refusal(train + "--classes 5", {"has 3 classes in its fc", "--replace-classifier"});
  EXPECT_EQ(
      run(train + "--classes 5 --replace-classifier --steps 1 --checkpoint c --save w.safetensors")
          .status,
      0);
  EXPECT_EQ(json_of("train --resume c --steps 2")["settings"]["classes"], 5);
  ASSERT_EQ(run("export --weights w.safetensors --output out.onnx").status, 0);
  EXPECT_EQ(read_onnx(folder / "out.onnx").logits, Shape{5});
}

TEST_F(OnnxProgram, ACheckpointFollowsAMovedFileAndRefusesAChangedOne) {
  EXPECT_EQ(run(train + "--steps 1 --checkpoint c --save w.safetensors").status, 0);
  std::filesystem::rename(folder / "net.onnx", folder / "moved.onnx");
  expect_refusal("train --resume c --steps 2", {"net.onnx", "missing", "--model"});
  EXPECT_EQ(run("train --resume c --steps 2 --model moved.onnx").status, 0);
  edited(folder / "net.onnx", [](auto& graph) { first_node(graph, "Relu").set_op_type("Tanh"); });
  expect_refusal("train --resume c --steps 3 --model net.onnx", {"has changed"});
  expect_refusal("eval --weights w.safetensors --data synthetic", {"has changed", "--model"});
}

TEST_F(OnnxProgram, NoOutputReplacesTheNetworksFile) {
  EXPECT_EQ(run(train + "--steps 1 --save w.safetensors").status, 0);
  expect_refusal(train + "--save net.onnx", {"--model"});
  expect_refusal("export --weights w.safetensors --output net.onnx", {"--output would overwrite"});
  EXPECT_EQ(read_file(folder / "net.onnx"), read_file(exported("old")));
}

}  // namespace
}  // namespace millrace::test
