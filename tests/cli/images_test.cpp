// Folders of images through the program.

#include <cmath>
#include <csignal>
#include <filesystem>

#include "cli/fixture.hpp"
#include "data/image_files.hpp"

namespace millrace::test {
namespace {

class Photos : public Program {
 protected:
  /// 27 training photos, so that three steps make an epoch, and two of each class to score.
  Photos() {
    int seed = 0;
    for (const std::string name : {"ant", "bee", "cat"}) {
      for (int i = 0; i < 11; ++i, ++seed) {
        const Picture noise = noise_picture(20 + 3 * i, 60 - seed, seed);
        write_file(folder / (i < 9 ? "photos/train/" : "photos/val/") + name + "/" +
                       std::to_string(i) + ".jpg",
                   i % 4 == 0 ? png_contents(noise) : jpeg_contents(noise));
      }
    }
  }

  [[nodiscard]] std::string tensor_bytes(const std::string& name) const {
    write_safetensors(folder / "bare", {.tensors = read_safetensors(folder / name).tensors});
    return read_file(folder / "bare");
  }

  const std::string train =
      "train --model cnn --widths 4,4,8 --data photos --image-size 12 --batch 8 --threads 1 ";
};

TEST_F(Photos, TenAugmentedStepsEqualFourAndSixMoreOnAnyCutAndWorkers) {
  write_file(folder / "photos/train/bee/3.jpg", "");
  const std::string plain =
      train + "--stages 2 --seed 5 --skip-unreadable --interpolation bicubic ";
  const std::string first = plain + "--augment --crop-fraction 0.95 ";
  const Json whole = json_of(first + "--steps 10 --checkpoint whole");
  (void)json_of(first + "--steps 4 --checkpoint four");
  for (const std::string change :
       {"", "--stages 1 --workers 3", "--split-before conv2,fc2 --schedule zb-h1"}) {
    const Json rest = json_of("train --resume four --steps 10 --checkpoint ten " + change);
    EXPECT_EQ(rest.at("losses"), Json(whole.at("losses").begin() + 4, whole.at("losses").end()));
    EXPECT_EQ(rest.at("eval"), whole.at("eval"));
    EXPECT_TRUE(tensor_bytes("ten") == tensor_bytes("whole")) << change;
  }
  for (const std::string change : {"--augment=false", "--no-flip"}) {
    EXPECT_NE(json_of("train --resume four --steps 5 " + change).at("losses")[0],
              whole.at("losses")[4]);
  }
}

TEST_F(Photos, EvalFollowsTheWeightsClassNamesAndTransform) {
  const Json trained = json_of(train + "--crop-fraction 0.7 --interpolation bicubic --save w " +
                               "--checkpoint state");
  for (const std::string file : {"w", "state"}) {
    EXPECT_EQ(read_safetensors(folder / file).metadata.at("class_names"), R"(["ant","bee","cat"])");
    EXPECT_EQ(json_of("eval --data photos --batch 8 --threads 1 --weights " + file).at("loss"),
              trained.at("eval").at("loss"));
  }
  std::filesystem::remove_all(folder / "photos/val/ant");
  std::filesystem::remove_all(folder / "photos/val/bee");
  const Json cats = json_of("eval --weights w --data photos/val --save-outputs out");
  const Tensor logits = read_safetensors(folder / "out").tensors.at("logits");
  double loss = 0;
  for (const int row : {0, 1}) {
    const auto own = logits.values<float>().subspan(3 * row);
    loss += (std::log(std::exp(own[0]) + std::exp(own[1]) + std::exp(own[2])) - own[2]) / 2;
  }
  EXPECT_NEAR(cats.at("loss"), loss, 1e-6);

  Safetensors unnamed = read_safetensors(folder / "w");
  unnamed.metadata.erase("class_names");
  write_safetensors(folder / "unnamed", unnamed);
  expect_refusal("eval --weights unnamed --data photos/val", {"only the class 'cat'"});
  unnamed.metadata["class_names"] = "ant,bee,cat";
  write_safetensors(folder / "unnamed", unnamed);
  expect_refusal("eval --weights unnamed --data photos/val", {"class_names is not a JSON list"});
}

TEST_F(Photos, TheWeightsKeepThePreprocessingThatTheDataChose) {
  for (int i = 0; i < 8; ++i) {
    write_file(folder / (i < 4 ? "icons/train/" : "icons/val/") + (i % 2 == 0 ? "a/" : "b/") +
                   std::to_string(i) + ".png",
               png_contents(noise_picture(i == 7 ? 9 : 8, 8, i)));
  }
  const Finished trained = run("train --model mlp --data icons --batch 4 --save w");
  EXPECT_THAT(trained.err, HasSubstr("4 rows to train on and 4 to score; classes: a (2), b (2)"));
  EXPECT_EQ(json_of("eval --weights w --data icons/val").at("loss"),
            json_of("eval --weights w --data icons").at("loss"));
}

TEST_F(Photos, ScansThatDifferInTheirLowestBitsAreToldApart) {
  for (int i = 0; i < 16; ++i) {
    write_file(folder / (i % 2 == 0 ? "scans/a/" : "scans/b/") + std::to_string(i) + ".pgm",
               deep_contents(1, 2, {600 + i % 2 * 20 + i, 620 - i % 2 * 20 + i}));
  }
  (void)json_of("train --model mlp --data scans --batch 16 --steps 30 --save w");
  EXPECT_EQ(json_of("eval --weights w --data scans").at("correct"), 16);
}

TEST_F(Photos, AClassOrALabelThatTheModelLacksIsRefusedBeforeAnyStep) {
  expect_refusal(train + "--classes 2", {"label 2", "--classes 3"});
  std::filesystem::copy(folder / "photos/train/ant", folder / "photos/train/.ipynb_checkpoints");
  EXPECT_EQ(json_of(train + "--steps 0 --save w").at("settings").at("classes"), 3);
  std::filesystem::copy(folder / "photos/train/ant", folder / "photos/train/ape");
  expect_refusal("eval --weights w --data photos/train", {"'ape'", "ant, bee, cat"});
  expect_refusal("train --weights w --data photos", {"'ape'", "--replace-classifier"});
  (void)json_of("train --weights w --data photos --batch 8 --replace-classifier --save new");
  EXPECT_EQ(read_safetensors(folder / "new").metadata.at("class_names"),
            R"(["ant","ape","bee","cat"])");
}

TEST_F(Photos, AnUnreadableImageEndsTheRunByItsPathUnlessItIsSkipped) {
  std::filesystem::resize_file(folder / "photos/val/bee/9.jpg", 700);
  const Finished stopped = run(train + "--save w");
  EXPECT_EQ(stopped.status, 2);
  EXPECT_THAT(stopped.err, HasSubstr("'photos/val/bee/9.jpg' is damaged"));
  EXPECT_THAT(stopped.err, HasSubstr("--skip-unreadable"));
  const Finished skipped =
      run("eval --weights w --data photos --skip-unreadable --save-outputs out --json");
  EXPECT_THAT(skipped.err, HasSubstr("skipped row 3: the image 'photos/val/bee/9.jpg'"));
  EXPECT_EQ(Json::parse(skipped.out).at("total"), 5);
  EXPECT_EQ(read_safetensors(folder / "out").tensors.at("logits").shape(), (Shape{5, 3}));
  EXPECT_THAT(run(train + "--ensemble 2 --skip-unreadable").err,
              HasSubstr("1 row of 6 could not be read"));
}

TEST_F(Photos, SaysOnceThatTheDevicesWaitForData) {
  // Decoding one of these takes far longer than a step of the model.
  const std::string large = jpeg_contents(noise_picture(1000, 1000, 0));
  for (const std::string name : {"a/0", "a/1", "b/0", "b/1"}) {
    write_file(folder / "large/" + name + ".jpg", large);
  }
  Process training(launch_of(
      "train --model mlp --widths 4 --data large --image-size 8 --batch 4 --steps 100000000"));
  ASSERT_TRUE(training.await("the devices wait for data"));
  training.send(SIGINT);
  const std::string said = training.finish().err;
  EXPECT_THAT(said, testing::ContainsRegex("for data [0-9]+% of the time, with .* worker"));
  EXPECT_EQ(said.find("wait for data"), said.rfind("wait for data"));
}

TEST_F(Photos, PredictGivesTheSoftmaxOfEvalsLogitsForAFolderOrOneImage) {
  (void)json_of(train + "--crop-fraction 0.7 --interpolation bicubic --mean 0.3 --save w");
  (void)json_of("eval --weights w --data photos/val --save-outputs out");
  const Tensor logits = read_safetensors(folder / "out").tensors.at("logits");
  const Json found = json_of("predict --weights w --data photos/val --stages 2").at("predictions");
  ASSERT_EQ(found.size(), 6);
  for (std::size_t row = 0; row < 6; ++row) {
    const auto own = logits.values<float>().subspan(3 * row, 3);
    const auto best = std::ranges::max_element(own) - own.begin();
    EXPECT_EQ(found[row].at("class"), (std::array{"ant", "bee", "cat"}[best]));
    EXPECT_NEAR(found[row].at("probability"),
                std::exp(own[best]) / (std::exp(own[0]) + std::exp(own[1]) + std::exp(own[2])),
                1e-6);
  }
  const std::string file = found[3].at("file");
  const Json one = json_of("predict --weights w --data " + file).at("predictions").at(0);
  EXPECT_EQ(one.at("file"), file);
  EXPECT_NEAR(one.at("probability"), found[3].at("probability"), 1e-6);
}

TEST_F(Photos, PredictKeepsNamesAsTextAndGoesOnPastABrokenImage) {
  (void)json_of(train + "--save w");
  write_file(folder / "=new/a,\"b\x1b.jpg", jpeg_contents(noise_picture(9, 9, 1)));
  write_file(folder / "=new/0.jpg", "");
  const Finished finished = run("predict --weights w --data =new --csv out.csv");
  EXPECT_EQ(finished.status, 1);
  EXPECT_THAT(finished.err, HasSubstr("0.jpg"));
  EXPECT_THAT(finished.out, Not(HasSubstr("\x1b")));
  EXPECT_THAT(read_file(folder / "out.csv"),
              testing::StartsWith("file,class,probability\n\"'=new/a,\"\"b"));
  EXPECT_EQ(json_of("predict --weights w --data =new --skip-unreadable").at("failures").size(), 1);
  expect_refusal("predict --data =new", {"--weights"});
}

}  // namespace
}  // namespace millrace::test
