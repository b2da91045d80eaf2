// Layouts of folders as people have them: each gives its real classes and splits, or a refusal.

#include <gmock/gmock.h>

#include "data/checks.hpp"
#include "data/image_files.hpp"
#include "data/scratch.hpp"

namespace millrace::test {
namespace {

/// "cat dog: 2 + 2" for those classes and rows in each split, or else the refusal. Each of `tops`
/// gets each of `leaves`, with one image.
std::string reading_of(const std::vector<std::string>& tops,
                       const std::vector<std::string>& leaves = {"cat", "dog"},
                       const DatasetOptions& options = {}) {
  const ScratchFolder folder;
  write_file(folder / "labels.csv", "1.png,cat\n");
  for (const std::string& top : tops) {
    for (const std::string& leaf : top.ends_with('/') ? std::vector<std::string>{""} : leaves) {
      write_file(folder / top + "/" + leaf + "/1.png", png_contents(plain_picture(1, 1, {0})));
    }
  }
  try {
    const Splits splits = open_dataset(folder.path(), options);
    std::string names;
    for (const std::string& name : splits.train->class_names()) {
      names += (names.empty() ? "" : " ") + name;
    }
    return names + ": " + std::to_string(splits.train->rows()) + " + " +
           std::to_string(splits.test ? splits.test->rows() : 0);
  } catch (const DataError& error) {
    return error.what();
  }
}

TEST(SplitFolders, WrappersAreEntered) {
  EXPECT_EQ(reading_of({"archive/pets"}), "cat dog: 2 + 0");
  EXPECT_EQ(reading_of({"train/images"}), "cat dog: 2 + 0");
  EXPECT_EQ(reading_of({"pets/train/images", "pets/val/images"}), "cat dog: 2 + 2");
  EXPECT_EQ(reading_of({"cat"}, {"2023", "2024"}, {.class_names = {"cat", "dog"}}),
            "cat dog: 2 + 0");
}

TEST(SplitFolders, SplitsAreKnownByTheirUsualNames) {
  for (const std::vector<std::string>& tops : std::vector<std::vector<std::string>>{
           {"seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred/"},
           {"training_set", "test_set"},
           {"TrainingSet", "ValidationSet"},
           {"train", "dev"},
           {"train2017", "val2017", "test2017/"},
           {"Train Images", "Test Images"}}) {
    EXPECT_EQ(reading_of(tops), "cat dog: 2 + 2") << tops[0];
  }
  EXPECT_EQ(reading_of({"train", "test/test/"}), "cat dog: 2 + 0");
  EXPECT_EQ(reading_of({"val", "test"}), "cat dog: 2 + 0");
}

TEST(SplitFolders, ClassesMayBeNamedLikeSplits) {
  EXPECT_EQ(reading_of({"car/", "ship/", "train/"}), "car ship train: 3 + 0");
  EXPECT_EQ(reading_of({"bullet_train/", "test_tube/"}), "bullet_train test_tube: 2 + 0");
  EXPECT_EQ(reading_of({"negative_test/", "positive_test/"}), "negative_test positive_test: 2 + 0");
  EXPECT_EQ(reading_of({"car", "ship", "train"}, {"2023", "2024"},
                       {.class_names = {"car", "ship", "train"}}),
            "car ship train: 6 + 0");
  EXPECT_EQ(reading_of({"cat/a/", "cat/b/", "dog/c/", "dog/d/"}), "cat dog: 4 + 0");
}

TEST(SplitFolders, WhatCanBeReadInTwoWaysIsRefused) {
  const auto ambiguous = ::testing::HasSubstr("may be classes or splits");
  EXPECT_THAT(reading_of({"car", "ship", "train"}, {"2023", "2024"}), ambiguous);
  EXPECT_THAT(reading_of({"train", "holdout"}), ambiguous);
  EXPECT_THAT(reading_of({"learn", "check"}), ambiguous);
  EXPECT_THAT(reading_of({"pets/train", "pets/val", "flowers/"}), ambiguous);
  EXPECT_THAT(reading_of({"train1", "train2"}), ::testing::HasSubstr("merge them"));
  EXPECT_THAT(reading_of({"images/"}), ::testing::HasSubstr("only the class 'images'"));
  EXPECT_THAT(reading_of({"seg_train/", "seg_test/"}),
              ::testing::HasSubstr("no images in folders"));
}

}  // namespace
}  // namespace millrace::test
