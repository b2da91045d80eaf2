#include "data/image/crops.hpp"

#include <algorithm>
#include <cmath>

#include "core/random.hpp"

namespace millrace::data {
namespace {

constexpr double kLeastArea = 0.08;
constexpr double kWidestRatio = 4.0 / 3;
constexpr int kCropAttempts = 10;

/// The random numbers of a row's crop. They skip the key's draw 0, which decides the flip.
class CropDraws {
 public:
  explicit CropDraws(std::uint64_t key) : key_(key) {}

  double uniform(double low, double high) {
    return low + (high - low) * core::random_uniform(key_, ++counter_);
  }
  /// From 0 to `most`, which is included.
  int up_to(int most) {
    return static_cast<int>(core::random_bits(key_, ++counter_) % (most + std::uint64_t{1}));
  }

 private:
  std::uint64_t key_;
  std::uint64_t counter_ = 0;
};

Axis centred_axis(int source, std::int64_t resized, int kept) {
  // Python rounds a half to the even neighbour.
  const std::int64_t spare = resized - kept;
  return {0, source, resized, spare / 2 + (spare % 4 == 3 ? 1 : 0), kept};
}

int nearest_pixel(double length) {
  return static_cast<int>(std::lround(length));
}

}  // namespace

Framing centre_crop(Size2d image, Size2d output, double fraction) {
  // The nudge keeps a quotient that is whole on paper from falling just short.
  const auto covered = [&](int side) { return static_cast<std::int64_t>(side / fraction + 1e-6); };
  std::int64_t height = covered(output.height);
  std::int64_t width = covered(output.width);
  if (image.width * height <= image.height * width) {
    height = width * image.height / image.width;
  } else {
    width = height * image.width / image.height;
  }
  return {centred_axis(image.height, height, output.height),
          centred_axis(image.width, width, output.width)};
}

Box random_resized_crop(Size2d image, std::uint64_t key) {
  CropDraws draws(key);
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = draws.uniform(kLeastArea, 1) * image.height * image.width;
    const double ratio = std::pow(kWidestRatio, draws.uniform(-1, 1));
    const int width = nearest_pixel(std::sqrt(area * ratio));
    const int height = nearest_pixel(std::sqrt(area / ratio));
    if (width > 0 && width <= image.width && height > 0 && height <= image.height) {
      return {draws.up_to(image.height - height), draws.up_to(image.width - width), height, width};
    }
  }
  const int height = std::min(image.height, nearest_pixel(image.width * kWidestRatio));
  const int width = std::min(image.width, nearest_pixel(image.height * kWidestRatio));
  return {(image.height - height) / 2, (image.width - width) / 2, height, width};
}

Box random_padded_crop(Size2d image, std::uint64_t key) {
  CropDraws draws(key);
  const auto shift = [&](int side) {
    const int padding = (side + 7) / 8;
    return draws.up_to(2 * padding) - padding;
  };
  return {shift(image.height), shift(image.width), image.height, image.width};
}

bool random_flip(std::uint64_t key) {
  return core::random_uniform(key, 0) < 0.5F;
}

Framing stretched(const Box& box, Size2d output) {
  return {{box.top, box.height, output.height, 0, output.height},
          {box.left, box.width, output.width, 0, output.width}};
}

int harmless_reduction(const Box& box, Size2d output) {
  const int ratio = std::min(box.height / output.height, box.width / output.width);
  int reduction = 1;
  while (4 * reduction <= ratio) {
    reduction *= 2;
  }
  return reduction;
}

Box reduced(const Box& box, int reduction) {
  const auto edge = [&](int at) { return (at + reduction / 2) / reduction; };
  return {edge(box.top), edge(box.left), edge(box.top + box.height) - edge(box.top),
          edge(box.left + box.width) - edge(box.left)};
}

}  // namespace millrace::data
