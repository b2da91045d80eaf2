#include <filesystem>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <millrace/millrace.hpp>

#include "onnx/fixtures.hpp"

namespace millrace::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Onnx : public testing::Test {
 protected:
  static void expect_pytorchs_logits(const OnnxModel& file) {
    const auto list = [&](const char* key) {
      return nlohmann::json::parse(file.metadata.at(key)).get<std::vector<float>>();
    };
    Trainer trainer(plan(file.model, {.stages = 2, .batch = 1}), open_devices("cpu:0,cpu:1"),
                    Adam{});
    trainer.set_weights(file.weights);
    const std::vector<float> image = list("image");
    const TensorMap out =
        trainer.predict({{"images", {image.data(), DType::float32, {1, 9, 9, 3}}}});
    const std::span<const float> logits = out.at("logits").values<float>();
    EXPECT_THAT(std::vector(logits.begin(), logits.end()),
                testing::Pointwise(testing::FloatNear(1e-5F), list("logits")));
  }

  static std::string refusal(const std::string& file, const OnnxOptions& options = {}) {
    try {
      static_cast<void>(read_onnx(file, options));
    } catch (const DataError& error) {
      return error.what();
    }
    return "it was read";
  }

  /// Moves the first tensor's bytes to `location`, at an offset.
  std::string with_external_data(const std::string& location) {
    return edited(folder / "inner/net.onnx", [&](onnx::GraphProto& graph) {
      onnx::TensorProto& tensor = *graph.mutable_initializer(0);
      write_file(folder / "inner/data", "pad" + tensor.raw_data());
      write_file(folder / "data", "pad" + tensor.raw_data());
      tensor.clear_raw_data();
      tensor.set_data_location(onnx::TensorProto::EXTERNAL);
      for (const auto& [key, value] : {std::pair{"location", location}, {"offset", "3"}}) {
        onnx::StringStringEntryProto& entry = *tensor.add_external_data();
        entry.set_key(key);
        entry.set_value(value);
      }
    });
  }

  ScratchFolder folder;
  std::string path = folder / "net.onnx";
};

TEST_F(Onnx, EachExportersFileGivesPyTorchsLogitsAlsoAfterARoundTrip) {
  for (const std::string name : {"new", "old", "old-opset-17", "folded"}) {
    SCOPED_TRACE(name);
    std::string warnings;
    const OnnxModel file = read_onnx(
        exported(name), {.on_warning = [&](const std::string& text) { warnings += text; }});
    expect_pytorchs_logits(file);
    EXPECT_EQ(warnings.find("folded into") != std::string::npos, name == "folded") << warnings;
    write_onnx(path, file.model, file.weights, file.metadata);
    const OnnxModel again = read_onnx(path);
    expect_pytorchs_logits(again);
    EXPECT_EQ(again.model.parameter_count(), file.model.parameter_count());
  }
}

TEST_F(Onnx, TensorsKeepPyTorchsNamesAlsoWhereTheExporterStoredEqualOnesOnce) {
  for (const char* name : {"new", "old"}) {
    const TensorMap weights = read_onnx(exported(name)).weights;
    EXPECT_EQ(weights.size(), 24);
    for (const char* tensor : {"stem.1.bias", "twin.bias", "twin.running_var", "groups.weight"}) {
      EXPECT_EQ(weights.at(tensor).shape(), Shape{4}) << tensor;
    }
    EXPECT_EQ(weights.at("gain").shape(), (Shape{4, 1, 1}));
    EXPECT_EQ(weights.at("rise.weight").shape(), (Shape{4, 1, 3, 3}));
  }
}

TEST_F(Onnx, NewClassesReplaceTheLastLayer) {
  const OnnxModel file = read_onnx(exported("new"), {.new_classes = 7});
  EXPECT_EQ(file.logits, Shape{7});
  EXPECT_EQ(file.last_layer, "fc");
  EXPECT_FALSE(file.weights.contains("fc.weight"));
}

TEST_F(Onnx, WhatItCannotComputeIsRefusedByName) {
  const auto retyped = [&](const char* from, const char* to) {
    return refusal(edited(path, [&](auto& graph) { first_node(graph, from).set_op_type(to); }));
  };
  EXPECT_THAT(retyped("Relu", "Softsign"),
              AllOf(HasSubstr("operator Softsign"), HasSubstr("/stem/stem.2/Relu"),
                    HasSubstr("custom-layers.md")));
  EXPECT_THAT(retyped("Relu", "Erf"), HasSubstr("the function that the Erf node"));
  EXPECT_THAT(refusal(edited(path,
                             [](auto& graph) {
                               first_node(graph, "ConvTranspose").set_input(1, "wide.weight");
                             })),
              HasSubstr("sharing the weight 'wide.weight'"));
  EXPECT_THAT(refusal(exported("old"), {.image_size = 12}),
              HasSubstr("exported for images of 9x9"));
  write_file(path, read_file(exported("old")).substr(0, 999));
  EXPECT_THAT(refusal(path), HasSubstr("cut short"));
}

TEST_F(Onnx, ExternalDataIsReadOnlyFromBesideTheModelAndCountsInTheDigest) {
  const OnnxModel file = read_onnx(with_external_data("data"));
  expect_pytorchs_logits(file);
  std::string bytes = read_file(folder / "inner/data");
  bytes[3] ^= 1;
  write_file(folder / "inner/data", bytes);
  EXPECT_NE(read_onnx(folder / "inner/net.onnx").digest, file.digest);
  std::filesystem::create_symlink(folder / "data", folder / "inner/link");
  for (const std::string& location :
       {std::string("../data"), folder / "data", std::string("link")}) {
    EXPECT_THAT(refusal(with_external_data(location)), HasSubstr("not beside it")) << location;
  }
  EXPECT_THAT(refusal(with_external_data("absent")), HasSubstr("'absent', which is missing"));
}

}  // namespace
}  // namespace millrace::test
