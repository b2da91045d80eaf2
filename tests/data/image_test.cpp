// Decoding, cropping and resizing of single images.

#include <zlib.h>

#include <cmath>
#include <set>

#include <gmock/gmock.h>

#include "data/checks.hpp"
#include "data/image/crops.hpp"
#include "data/image/decoder.hpp"
#include "data/image/resample.hpp"
#include "data/image_files.hpp"
#include "data/scratch.hpp"

namespace millrace::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

Bytes box_of(data::PixelView view, int height, int width) {
  Bytes pixels;
  for (int y = 0; y < height; ++y) {
    const std::uint8_t* const row = view.first + y * view.stride;
    pixels.insert(pixels.end(), row, row + 3 * width);
  }
  return pixels;
}

int largest_difference(const Bytes& first, const Bytes& second) {
  int largest = first.size() == second.size() ? 0 : 255;
  for (std::size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    largest = std::max(largest, std::abs(first[i] - second[i]));
  }
  return largest;
}

std::string big_endian(std::uint32_t value) {
  return idx_contents({value}, "").substr(4);
}

class ImageFile : public ::testing::Test {
 protected:
  Bytes rgb_of(const std::string& contents) {
    write_file(path, contents);
    return column<std::uint8_t>(open_cats().train, "images");
  }

  [[nodiscard]] Splits open_cats(DatasetOptions options = {}) const {
    options.class_names = {"cat"};
    return open_dataset(folder.path(), options);
  }

  std::string why_not_opened(const std::string& contents) {
    write_file(path, contents);
    return refusal([&] { (void)data::open_image(path); });
  }

  ScratchFolder folder;
  std::string path = folder / "cat/1.JPEG";
};

TEST_F(ImageFile, ColourGreyAndCmykJpegsGiveTheirRgb) {
  const auto error = [&](const Bytes& stored, const Bytes& rgb, const JpegSettings& settings) {
    return largest_difference(rgb_of(jpeg_contents(plain_picture(9, 20, stored), settings)),
                              plain_picture(9, 20, rgb).pixels);
  };
  EXPECT_LE(error({200, 100, 30}, {200, 100, 30}, {}), 1);
  EXPECT_LE(error({200, 100, 30}, {200, 100, 30}, {.progressive = true}), 1);
  EXPECT_EQ(error({77}, {77, 77, 77}, {}), 0);
  // No cyan, 60% magenta, all yellow and 20% black leave 80%, 32% and none of the light.
  EXPECT_EQ(error({255, 102, 0, 204}, {204, 82, 0}, {}), 0);
  EXPECT_LE(error({255, 102, 0, 204}, {204, 82, 0}, {.ycck = true}), 1);
}

TEST_F(ImageFile, APngNamedJpegGivesItsRgbOnWhite) {
  const Picture noise = noise_picture(5, 7, 1);
  EXPECT_EQ(rgb_of(png_contents(noise)), noise.pixels);
  EXPECT_EQ(rgb_of(png_contents(plain_picture(1, 1, {9}))), (Bytes{9, 9, 9}));
  EXPECT_EQ(rgb_of(png_contents(plain_picture(1, 1, {5, 51}))), (Bytes{205, 205, 205}));
  EXPECT_EQ(rgb_of(png_contents(plain_picture(1, 1, {1, 2, 3, 0}))), (Bytes{255, 255, 255}));
  EXPECT_EQ(rgb_of(png_contents(plain_picture(1, 1, {1, 2, 3, 255}))), (Bytes{1, 2, 3}));
}

/// Pillow wrote these from the formula below. Those named "turned" lie on their side, with a tag.
TEST_F(ImageFile, EveryFormatGivesTheSamePicture) {
  Bytes expected;
  for (int y = 0; y < 4; ++y) {
    for (int x = 0; x < 6; ++x) {
      for (const int sample : {40 * x, 60 * y, 10 * (x + y)}) {
        expected.push_back(sample);
      }
    }
  }
  int files = 0;
  for (const auto& file : std::filesystem::directory_iterator(MILLRACE_TESTS_DIR "/data/images")) {
    const std::string whole = read_file(file.path());
    EXPECT_EQ(rgb_of(whole), expected) << file.path();
    EXPECT_THAT(refusal([&] { rgb_of(whole.substr(0, 50)); }), HasSubstr(path)) << file.path();
    ++files;
  }
  EXPECT_EQ(files, 9);
}

TEST_F(ImageFile, EveryOrientationIsUndoneInAnyPartAndAtAnyReduction) {
  // By the EXIF standard, the upright corner at which each code starts the stored rows, and whether
  // those run down it.
  struct Layout {
    bool right, bottom, down;
  };
  constexpr Layout kLayouts[] = {{false, false, false}, {true, false, false}, {true, true, false},
                                 {false, true, false},  {false, false, true}, {true, false, true},
                                 {true, true, true},    {false, true, true}};
  const std::string plain = jpeg_contents(noise_picture(16, 24, 1));
  for (int code = 1; code <= 8; ++code) {
    for (const int reduction : {1, 2}) {
      const auto [right, bottom, down] = kLayouts[code - 1];
      const data::Box all{0, 0, 16 / reduction, 24 / reduction};
      const data::DecodedPixels stored =
          data::open_jpeg("", plain)->decode(all, reduction, DType::uint8);
      const auto image = data::open_jpeg("", with_orientation(plain, code));
      ASSERT_EQ(image->size().height, down ? 24 : 16) << code;
      const data::Box box{1, 2, 3, 5};
      Bytes expected;
      for (int y = box.top; y < box.top + box.height; ++y) {
        for (int x = box.left; x < box.left + box.width; ++x) {
          const int from_side = right ? image->size().width / reduction - 1 - x : x;
          const int from_edge = bottom ? image->size().height / reduction - 1 - y : y;
          const std::uint8_t* pixel = stored.view.first + 3 * (down ? from_edge : from_side) +
                                      stored.view.stride * (down ? from_side : from_edge);
          expected.insert(expected.end(), pixel, pixel + 3);
        }
      }
      EXPECT_EQ(box_of(image->decode(box, reduction, DType::uint8).view, 3, 5), expected) << code;
    }
  }
}

TEST_F(ImageFile, ATenBitScanKeepsItsLevelsAndGetsItsOwnNormalisation) {
  write_file(path, deep_contents(1, 4, {100, 101, 1022, 1023}));
  const auto scans = open_cats({.channels = 1}).train;
  const auto near = [](double level) { return ::testing::FloatNear(level / 65535, 1e-8); };
  EXPECT_THAT(column<float>(scans, "images"),
              ::testing::ElementsAre(near(100), near(101), near(1022), near(1023)));
  EXPECT_THAT(scans->input_options().mean, ::testing::ElementsAre(near(561.5)));
  EXPECT_THAT(scans->input_options().deviation, ::testing::ElementsAre(near(461.0003)));
  EXPECT_THAT(
      refusal([&] { column<std::uint8_t>(open_cats({.dtype = DType::uint8}).train, "images"); }),
      HasSubstr("nearly black"));
}

TEST_F(ImageFile, ASixteenBitPhotoIsNormalisedAsItsEightBitCopyIs) {
  write_file(path, deep_contents(1, 2, {257 * 3, 257 * 250}));
  EXPECT_EQ(open_cats().train->input_options().mean, (std::vector{0.485F, 0.456F, 0.406F}));
  EXPECT_EQ(column<std::uint8_t>(open_cats({.channels = 1, .dtype = DType::uint8}).train, "images"),
            (Bytes{3, 250}));
}

TEST(Resampler, FloatsFollowTheBytes) {
  const Picture noise = noise_picture(19, 31, 4);
  const std::vector<float> floats(noise.pixels.begin(), noise.pixels.end());
  data::Framing framing = data::stretched({0, 0, 19, 31}, {7, 40});
  framing.mirrored = true;
  const data::Resampler resampler(framing, Interpolation::bilinear);
  Bytes rounded(7 * 40 * 3);
  std::vector<float> exact(rounded.size());
  resampler.run({noise.pixels.data(), 31 * 3}, 3, rounded.data());
  resampler.run({reinterpret_cast<const std::uint8_t*>(floats.data()), 31 * 12}, 3, exact.data());
  EXPECT_THAT(exact, ::testing::Pointwise(::testing::FloatNear(1),
                                          std::vector<float>(rounded.begin(), rounded.end())));
}

TEST_F(ImageFile, APartOfAJpegEqualsThatPartOfTheWhole) {
  std::mt19937 random(1);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  for (int trial = 0; trial < 300; ++trial) {
    const Picture noise = noise_picture(40 + below(70), 40 + below(70), trial);
    const JpegSettings settings{1 + below(2), 1 + below(2), below(4) == 0};
    const std::string file = jpeg_contents(noise, settings);
    const int reduction = below(2) == 0 ? 1 : 1 << below(4);
    const data::Box all = data::reduced({0, 0, noise.height, noise.width}, reduction);
    data::Box box{below(all.height), below(all.width)};
    box.height = 1 + below(all.height - box.top);
    box.width = 1 + below(all.width - box.left);
    const data::DecodedPixels whole =
        data::open_jpeg("", file)->decode(all, reduction, DType::uint8);
    const data::PixelView corner{whole.view.first + box.top * whole.view.stride + 3 * box.left,
                                 whole.view.stride};
    ASSERT_EQ(box_of(data::open_jpeg("", file)->decode(box, reduction, DType::uint8).view,
                     box.height, box.width),
              box_of(corner, box.height, box.width))
        << "trial " << trial;
  }
}

TEST_F(ImageFile, EveryTruncationIsRefusedByPath) {
  const Picture noise = noise_picture(8, 8, 2);
  const std::string jpeg = jpeg_contents(noise);
  const std::string png = png_contents(noise);
  // A PNG's last 12 bytes only say that it ends, and the checksums before them guard no pixel.
  for (const std::string& whole : {jpeg, png.substr(0, png.size() - 20)}) {
    for (std::size_t size = 0; size < whole.size(); size += 3) {
      EXPECT_THAT(refusal([&] { rgb_of(whole.substr(0, size)); }), HasSubstr(path)) << size;
    }
  }
  EXPECT_THAT(why_not_opened("<svg xmlns='http://www.w3.org/2000/svg'/>"),
              HasSubstr("is not JPEG, PNG"));
}

TEST_F(ImageFile, AbsurdSizesAreRefusedByTheHeaderAlone) {
  const auto jpeg_claiming = [&](std::uint32_t height, std::uint32_t width) {
    std::string file = jpeg_contents(noise_picture(8, 8, 3));
    return why_not_opened(
        file.replace(file.find("\xFF\xC0") + 5, 4, big_endian(height << 16U | width)));
  };
  const auto png_claiming = [&](std::uint32_t height, std::uint32_t width) {
    std::string file = png_contents(noise_picture(8, 8, 3));
    file.replace(16, 8, big_endian(width) + big_endian(height));
    const uLong sum = crc32(0, reinterpret_cast<const Bytef*>(&file[12]), 17);
    return why_not_opened(file.replace(29, 4, big_endian(sum)));
  };
  const auto past_limits = AllOf(HasSubstr(path), HasSubstr("65500 a side and 134217728 in all"));
  EXPECT_THAT(jpeg_claiming(65000, 65000), past_limits);
  EXPECT_THAT(jpeg_claiming(65535, 1), HasSubstr("65500"));
  EXPECT_THAT(png_claiming(0x7FFFFFFF, 0x7FFFFFFF), HasSubstr("Invalid IHDR"));
  EXPECT_THAT(png_claiming(1, 65501), past_limits);
  EXPECT_THAT(jpeg_claiming(10000, 10000), HasSubstr("cannot hold the 10000x10000 pixels"));
  EXPECT_THAT(png_claiming(10000, 10000), HasSubstr("is damaged"));
  std::filesystem::resize_file(path, std::int64_t{1} << 30);
  EXPECT_THAT(refusal([&] { (void)data::open_image(path); }), HasSubstr("limit is 512"));
}

/// One direction of a triangle filter that widens when it shrinks. Swaps rows and columns.
Picture filtered_and_transposed(const Picture& from, int width) {
  Picture to{width, from.height, from.channels, Bytes(width * from.height * from.channels)};
  const double step = static_cast<double>(from.width) / width;
  for (int i = 0; i < std::ssize(to.pixels); ++i) {
    const int y = i / to.channels % to.width;
    const double centre = (0.5 + static_cast<int>(i / to.channels / to.width)) * step;
    double sum = 0;
    double weights = 0;
    for (int x = 0; x < from.width; ++x) {
      const double weight = std::max(0.0, 1 - std::abs(x + 0.5 - centre) / std::max(step, 1.0));
      sum += weight * from.pixels[(y * from.width + x) * from.channels + i % to.channels];
      weights += weight;
    }
    to.pixels[i] = std::lround(sum / weights);
  }
  return to;
}

TEST(Resampler, FollowsTheTriangleFilterAtAnySizeAndMirrors) {
  std::mt19937 random(2);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 100; ++trial) {
    const Picture noise = noise_picture(up_to(50), up_to(50), trial, up_to(4));
    const Size2d size(up_to(24), up_to(24));
    const Bytes expected =
        filtered_and_transposed(filtered_and_transposed(noise, size.width), size.height).pixels;
    data::Framing framing = data::stretched({0, 0, noise.height, noise.width}, size);
    framing.mirrored = trial % 2 == 1;
    Bytes resized(expected.size());
    data::Resampler(framing, Interpolation::bilinear)
        .run({noise.pixels.data(), noise.width * noise.channels}, noise.channels, resized.data());
    for (auto row = resized.begin(); framing.mirrored && row != resized.end();) {
      std::reverse(row, row + size.width * noise.channels);
      for (int x = 0; x < size.width; ++x, row += noise.channels) {
        std::reverse(row, row + noise.channels);
      }
    }
    ASSERT_LE(largest_difference(resized, expected), 1) << "trial " << trial;
  }
}

TEST(Crops, TheCentreIsThatOfResize256AndCenterCrop224) {
  const data::Framing wide = data::centre_crop({375, 500}, 224, 0.875);
  EXPECT_EQ(wide.vertical.resized, 256);
  EXPECT_EQ(wide.vertical.kept_first, 16);
  EXPECT_EQ(wide.horizontal.resized, 341);
  EXPECT_EQ(wide.horizontal.kept_first, 58);  // Python rounds 58.5 to the even side.
  EXPECT_EQ(data::centre_crop({343, 256}, 224, 0.875).vertical.kept_first, 60);
}

TEST(Crops, RandomOnesStayInsideAndSpanTheirRanges) {
  double least = 1;
  double most = 0;
  int flips = 0;
  std::set<std::pair<int, int>> shifts;
  for (std::uint64_t key = 0; key < 2000; ++key) {
    for (const Size2d size : {Size2d(1, 1), Size2d(2, 900), Size2d(375, 500)}) {
      const data::Box box = data::random_resized_crop(size, key);
      ASSERT_TRUE(box.top >= 0 && box.height > 0 && box.top + box.height <= size.height);
      ASSERT_TRUE(box.left >= 0 && box.width > 0 && box.left + box.width <= size.width);
    }
    const data::Box box = data::random_resized_crop(1000, key);
    ASSERT_LT(std::abs(std::log(1.0 * box.width / box.height)), std::log(4.0 / 3) + 0.005);
    least = std::min(least, box.height * box.width / 1e6);
    most = std::max(most, box.height * box.width / 1e6);
    flips += data::random_flip(key) ? 1 : 0;
    const data::Box padded = data::random_padded_crop(32, key);
    shifts.emplace(padded.top, padded.left);
  }
  EXPECT_NEAR(least, 0.08, 0.005);
  EXPECT_GT(most, 0.95);
  EXPECT_NEAR(flips, 1000, 80);
  EXPECT_EQ(shifts.size(), 9 * 9);
  EXPECT_EQ(*shifts.begin(), std::pair(-4, -4));
  EXPECT_EQ(*shifts.rbegin(), std::pair(4, 4));
}

}  // namespace
}  // namespace millrace::test
