#include <set>

#include <gmock/gmock.h>

#include "data/checks.hpp"
#include "data/image_files.hpp"
#include "data/scratch.hpp"

namespace millrace::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;

/// Red is the column and green the row, both from 1; blue is 51.
std::string cifar_record(std::string labels) {
  for (int i = 0; i < 3072; ++i) {
    labels += static_cast<char>(i < 1024 ? 1 + i % 32 : i < 2048 ? 1 + i % 1024 / 32 : 51);
  }
  return labels;
}

class Cifar : public ::testing::Test {
 protected:
  Cifar() {
    write_file(ten + "data_batch_1.bin", cifar_record({3}) + cifar_record({9}));
    write_file(ten + "data_batch_2.bin", cifar_record({0}));
    write_file(ten + "test_batch.bin", cifar_record({7}));
    write_file(ten + "batches.meta.txt", "a\r\nb\nc\nd\ne\nf\ng\nh\ni\nj\n\n");
  }

  [[nodiscard]] std::string why_not_cifar() const {
    return refusal([&] { (void)open_dataset(folder.path()); });
  }

  ScratchFolder folder;
  std::string ten = folder / "cifar-10-batches-bin/";
};

TEST_F(Cifar, PlanesBecomePixelsAndLabelsFollowTheNames) {
  const Splits splits = open_dataset(folder.path());
  EXPECT_THAT(column<std::int64_t>(splits.train, "labels"), ElementsAre(3, 9, 0));
  EXPECT_EQ(splits.test->class_names().at(7), "h");
  const Bytes pixels = column<std::uint8_t>(splits.test, "images");
  EXPECT_THAT(Bytes(&pixels[3 * (5 * 32 + 2)], &pixels[3 * (5 * 32 + 3)]), ElementsAre(3, 6, 51));
  EXPECT_THAT(splits.test->input_options().mean,
              ElementsAre(FloatNear(16.5F / 255, 1e-7F), FloatNear(16.5F / 255, 1e-7F),
                          FloatNear(0.2F, 1e-7F)));
  const Splits reversed = open_dataset(
      ten, {.image_size = 48, .class_names = {"j", "i", "h", "g", "f", "e", "d", "c", "b", "a"}});
  EXPECT_THAT(column<std::int64_t>(reversed.test, "labels"), ElementsAre(2));
  EXPECT_EQ(reversed.test->fields()[0].shape, (Shape{48, 48, 3}));
}

TEST_F(Cifar, AHundredClassesUseTheFineLabel) {
  write_file(folder / "cifar-100-binary/train.bin", cifar_record({19, 99}) + cifar_record({4, 0}));
  EXPECT_THAT(why_not_cifar(), HasSubstr("could be meant"));
  const Splits splits = open_dataset(folder / "cifar-100-binary");
  EXPECT_EQ(splits.train->classes(), 100);
  EXPECT_THAT(column<std::int64_t>(splits.train, "labels"), ElementsAre(99, 0));
}

TEST_F(Cifar, AnAugmentedImageIsShiftedByUpToFourOverZerosAndMayBeMirrored) {
  Loader loader(open_dataset(ten, {.augment = true}).train, {.batch = 1});
  std::set<int> directions;
  std::set<int> shifts;
  for (int trial = 0; trial < 100; ++trial) {
    const Bytes pixels = elements<std::uint8_t>(loader.next().at("images"));
    const std::uint8_t* const middle = &pixels[3 * (16 * 32 + 16)];
    const int direction = middle[3] - middle[0];
    directions.insert(direction);
    shifts.insert(middle[1] - 17);
    Bytes expected;
    for (int i = 0; i < 1024; ++i) {
      const int x = middle[0] + direction * (i % 32 - 16);
      const int y = middle[1] + i / 32 - 16;
      for (const int value : {x, y, 51}) {
        expected.push_back(std::min(x, y) >= 1 && std::max(x, y) <= 32 ? value : 0);
      }
    }
    ASSERT_EQ(pixels, expected);
  }
  EXPECT_THAT(directions, ElementsAre(-1, 1));
  EXPECT_THAT(shifts, ElementsAre(-4, -3, -2, -1, 0, 1, 2, 3, 4));
}

TEST_F(Cifar, DamagedAndPickledFilesAreRefused) {
  write_file(ten + "test_batch.bin", cifar_record({10}));
  EXPECT_THAT(why_not_cifar(), HasSubstr("the label 10, past CIFAR-10's 10 classes"));
  write_file(ten + "test_batch.bin", cifar_record({}));
  EXPECT_THAT(why_not_cifar(), HasSubstr("test_batch.bin' is truncated"));
  std::filesystem::remove(ten + "data_batch_1.bin");
  EXPECT_THAT(why_not_cifar(), HasSubstr("lacks data_batch_1.bin"));
  std::filesystem::remove_all(ten);
  write_file(folder / "cifar-10-batches-py/data_batch_1", "pickle");
  write_file(folder / "cifar-10-batches-py/batches.meta", "pickle");
  EXPECT_THAT(why_not_cifar(), HasSubstr("cifar-10-binary.tar.gz"));
}

}  // namespace
}  // namespace millrace::test
