#include <sys/resource.h>
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <gmock/gmock.h>

#include <millrace/data.hpp>
#include <millrace/safetensors.hpp>

#include "data/checks.hpp"
#include "data/scratch.hpp"

namespace millrace::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::FloatNear;
using ::testing::HasSubstr;

void write_gzip(const std::string& path, const std::string& contents) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, contents.data(), contents.size());
  gzclose(file);
}

class DataFiles : public ::testing::Test {
 protected:
  void write_idx_split(const std::string& prefix) {
    write_file(folder / prefix + "-images-idx3-ubyte", images);
    write_file(folder / prefix + "-labels-idx1-ubyte", labels);
  }

  std::string write_tensors(const Tensor& image_tensor, std::vector<std::int64_t> classes) {
    const Tensor label_tensor({classes.data(), DType::int64, {std::ssize(classes)}});
    std::string path = folder / "any name";
    write_safetensors(path, {{{"images", image_tensor}, {"labels", label_tensor}}});
    return path;
  }

  static std::string why_not(const std::string& path) {
    return refusal([&] { (void)open_dataset(path); });
  }

  ScratchFolder folder;
  std::string images = idx_contents({2, 1, 3}, {0, 51, 102, 0, 51, 102});
  std::string labels = idx_contents({2}, {4, 1});
};

TEST_F(DataFiles, IdxImagesStayBytesWithOneChannel) {
  write_idx_split("train");
  const Splits splits = open_dataset(folder.path());
  EXPECT_EQ(splits.test, nullptr);
  EXPECT_EQ(splits.train->fields()[0].shape, (Shape{1, 3, 1}));
  EXPECT_EQ(splits.train->classes(), 5);
  EXPECT_THAT(column<std::uint8_t>(splits.train, "images"), ElementsAre(0, 51, 102, 0, 51, 102));
  EXPECT_THAT(column<std::int64_t>(splits.train, "labels"), ElementsAre(4, 1));
  const InputOptions input = splits.train->input_options();
  EXPECT_EQ(input.dtype, DType::uint8);
  EXPECT_THAT(input.mean, ElementsAre(FloatNear(0.2F, 1e-7F)));
  EXPECT_THAT(input.deviation, ElementsAre(FloatNear(0.2F * std::sqrt(2.0F / 3), 1e-7F)));
}

TEST_F(DataFiles, IdxFilesAreFoundUnderTheirUsualNamesAndCompressionByContent) {
  write_file(folder / "MNIST/raw/train-images.idx3-ubyte", images);
  write_gzip(folder / "MNIST/raw/train-images.idx3-ubyte.gz", images);
  write_gzip(folder / "MNIST/raw/train-labels.idx1-ubyte", labels);
  write_file(folder / "MNIST/raw/t10k-images-idx3-ubyte.gz", images);
  write_gzip(folder / "MNIST/raw/t10k-labels-idx1-ubyte.gz", idx_contents({2}, {0, 6}));
  write_file(folder / "MNIST/raw/._train-labels.idx1-ubyte", "left by an archiver");
  for (const char* name : {"", "MNIST", "MNIST/raw/"}) {
    const Splits splits = open_dataset(folder / name);
    EXPECT_THAT(column<std::int64_t>(splits.test, "labels"), ElementsAre(0, 6));
    EXPECT_EQ(splits.train->classes(), 7);
  }
  write_idx_split("FashionMNIST/raw/train");
  EXPECT_THAT(why_not(folder.path()), HasSubstr("name one of them"));
}

TEST_F(DataFiles, EveryTruncationOfAnIdxFileIsRefused) {
  write_idx_split("train");
  const std::string path = folder / "train-images-idx3-ubyte";
  write_gzip(path, images);
  for (const std::string& whole : {images, read_file(path)}) {
    for (std::size_t size = 0; size < whole.size(); ++size) {
      write_file(path, whole.substr(0, size));
      EXPECT_THAT(why_not(folder.path()), HasSubstr(path)) << size << " of " << whole.size();
    }
  }
}

TEST_F(DataFiles, ALargeGzipFileNeedsItsWholeChecksum) {
  write_idx_split("train");
  const std::string path = folder / "train-images-idx3-ubyte";
  write_gzip(path, idx_contents({2, 1000, 1000}, std::string(2000000, 'x')));
  std::string whole = read_file(path);
  write_file(path, whole.substr(0, whole.size() - 6));
  EXPECT_THAT(why_not(folder.path()), HasSubstr("truncated"));
  whole[whole.size() - 6] ^= 1;
  write_file(path, whole);
  EXPECT_THAT(why_not(folder.path()), HasSubstr("damaged"));
}

TEST_F(DataFiles, AGzipFileGetsNoMemoryForGigabytesThatItLacks) {
  write_idx_split("train");
  const std::string path = folder / "train-images-idx3-ubyte";
  gzFile file = gzopen(path.c_str(), "wb0");
  const std::string contents = idx_contents({2, 1 << 15, 1 << 15}, std::string(3 << 20, 'x'));
  gzwrite(file, contents.data(), contents.size());
  gzclose(file);
  const auto peak_kibibytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const auto before = peak_kibibytes();
  EXPECT_THAT(why_not(folder.path()), HasSubstr("cannot fill its shape [2, 32768, 32768]"));
  EXPECT_LT(peak_kibibytes() - before, 100 << 10);
}

TEST_F(DataFiles, IdxFilesThatDoNotFitAreRefused) {
  const auto with = [&](const std::string& name, const std::string& contents) {
    write_idx_split("train");
    write_idx_split("t10k");
    write_file(folder / name, contents);
    return why_not(folder.path());
  };
  const std::string name = "t10k-images-idx3-ubyte";
  EXPECT_THAT(with(name, idx_contents({1, 1, 3}, "abc")), HasSubstr("do not match the labels"));
  EXPECT_THAT(with(name, labels), HasSubstr("do not match the labels"));
  EXPECT_THAT(with(name, idx_contents({2, 3, 1}, "abcdef")), HasSubstr("are [3, 1, 1] but"));
  EXPECT_THAT(with(name, images + "x"), HasSubstr("longer than its shape"));
  EXPECT_THAT(with(name, idx_contents({~0U, ~0U, ~0U}, "")), HasSubstr("to 16.0 GiB"));
  EXPECT_THAT(with(name, idx_contents({0, 1, 3}, "")), HasSubstr("from 1 byte"));
  EXPECT_THAT(with(name, idx_contents({2000, 2000, 2000}, "")), HasSubstr("truncated"));
  EXPECT_THAT(with(name, std::string("\0\0\x0D\x03", 4)), HasSubstr("IDX type 0x0d"));
  EXPECT_THAT(with("test-images-idx3-ubyte", images), HasSubstr("could be meant"));
}

TEST_F(DataFiles, APathWithoutADataSetIsExplained) {
  EXPECT_THAT(why_not(folder.path()), HasSubstr("holds no data set"));
  EXPECT_THAT(why_not(folder / "none"), HasSubstr("No such file"));
  write_file(folder / "notes.txt", "words, and more words");
  EXPECT_THAT(why_not(folder / "notes.txt"), HasSubstr("no known format"));
  write_file(folder / "train-images-idx3-ubyte", images);
  EXPECT_THAT(why_not(folder / "train-images-idx3-ubyte"), HasSubstr("give the folder"));
  EXPECT_THAT(why_not(folder.path()), HasSubstr("lacks train-labels-idx1-ubyte"));
}

TEST_F(DataFiles, SafetensorsImagesBecomeChannelsLastAndKeepTheirValues) {
  Tensor planes(DType::float32, {2, 2, 1, 3});
  std::iota(planes.values<float>().begin(), planes.values<float>().end(), 0.0F);
  const Splits splits = open_dataset(write_tensors(planes, {2, 0}));
  EXPECT_EQ(splits.train->fields()[0].shape, (Shape{1, 3, 2}));
  EXPECT_EQ(splits.train->classes(), 3);
  EXPECT_EQ(splits.train->input_options().dtype, DType::float32);
  EXPECT_TRUE(splits.train->input_options().mean.empty());
  EXPECT_THAT(column<float>(splits.train, "images"),
              ElementsAreArray<float>({0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11}));
  EXPECT_THAT(column<std::int64_t>(splits.train, "labels"), ElementsAre(2, 0));
}

TEST_F(DataFiles, SafetensorsThatAreNoDataSetAreRefused) {
  const Tensor good(DType::float32, {2, 1, 2, 2});
  EXPECT_THAT(why_not(write_tensors(good, {0, -1})), HasSubstr("label -1 in row 1"));
  EXPECT_THAT(why_not(write_tensors(good, {1LL << 40, 0})), HasSubstr("out of range"));
  EXPECT_THAT(why_not(write_tensors(good, {0})), HasSubstr("store int64 [2]"));
  for (const Tensor& bad : {Tensor(DType::uint8, {2, 1, 2, 2}), Tensor(DType::float32, {2, 4}),
                            Tensor(DType::float32, {2, 0, 2, 2})}) {
    EXPECT_THAT(why_not(write_tensors(bad, {0, 1})), HasSubstr("store float32 [rows, channels"));
  }
  write_safetensors(folder / "weights", {{{"fc.weight", good}}});
  EXPECT_THAT(why_not(folder / "weights"), AllOf(HasSubstr("'images'"), HasSubstr("fc.weight")));
}

TEST(FashionMnist, HasItsPublishedSizesLabelsAndMoments) {
  const std::string path = "/usr/share/datasets/fashion-mnist";
  if (!std::filesystem::exists(path)) {
    GTEST_SKIP() << "the package dataset-fashion-mnist is not installed";
  }
  const Splits splits = open_dataset(path);
  EXPECT_EQ(splits.train->rows(), 60000);
  EXPECT_EQ(splits.test->fields()[0].shape, (Shape{28, 28, 1}));
  EXPECT_EQ(splits.train->classes(), 10);
  EXPECT_NEAR(splits.train->input_options().mean.at(0), 0.2860, 1e-4);
  EXPECT_NEAR(splits.train->input_options().deviation.at(0), 0.3530, 1e-4);
  Loader loader(splits.train, {.batch = 8, .shuffle = false});
  EXPECT_THAT(elements<std::int64_t>(loader.next().at("labels")),
              ElementsAre(9, 0, 0, 3, 0, 2, 7, 2));
  const std::vector<std::int64_t> labels = column<std::int64_t>(splits.test, "labels");
  for (int label = 0; label < 10; ++label) {
    EXPECT_EQ(std::count(labels.begin(), labels.end(), label), 1000);
  }
}

TEST(SyntheticData, FollowsItsSeedAndHasTheMomentsThatItStates) {
  SyntheticOptions options{.rows = 300, .image_size = {9, 7}, .channels = 3, .classes = 100};
  const auto dataset = synthetic_dataset(options);
  const std::vector<std::uint8_t> pixels = column<std::uint8_t>(dataset, "images");
  EXPECT_EQ(pixels, column<std::uint8_t>(synthetic_dataset(options), "images"));
  options.seed = 1;
  EXPECT_NE(pixels, column<std::uint8_t>(synthetic_dataset(options), "images"));

  const InputOptions input = dataset->input_options();
  double sum = 0;
  double squares = 0;
  for (const std::uint8_t pixel : pixels) {
    const double value = (pixel / 255.0 - input.mean[0]) / input.deviation[0];
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / pixels.size(), 0, 0.03);
  EXPECT_NEAR(squares / pixels.size(), 1, 0.03);
  EXPECT_THROW((void)synthetic_dataset({.classes = 0}), InvalidArgument);
}

TEST(SyntheticData, TheNearestImageHasTheSameLabel) {
  constexpr std::size_t kPixels = 225;
  const auto dataset =
      synthetic_dataset({.rows = 40, .image_size = 15, .channels = 1, .classes = 4});
  const std::vector<std::uint8_t> pixels = column<std::uint8_t>(dataset, "images");
  const std::vector<std::int64_t> labels = column<std::int64_t>(dataset, "labels");
  EXPECT_EQ(*std::max_element(labels.begin(), labels.end()), 3);
  for (std::size_t row = 0; row < labels.size(); ++row) {
    std::vector<double> distances(labels.size());
    for (std::size_t i = 0; i < pixels.size(); ++i) {
      distances[i / kPixels] += std::pow(pixels[i] - pixels[row * kPixels + i % kPixels], 2);
    }
    distances[row] = INFINITY;
    EXPECT_EQ(labels[std::min_element(distances.begin(), distances.end()) - distances.begin()],
              labels[row]);
  }
}

}  // namespace
}  // namespace millrace::test
