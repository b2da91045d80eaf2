#include "data/transformed.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "data/image/crops.hpp"
#include "data/image/decoder.hpp"
#include "data/image/resample.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

/// Wraps a data set, and transforms each image as it is read.
class ImageTransform : public Dataset {
 public:
  explicit ImageTransform(std::shared_ptr<const Dataset> source)
      : source_(std::move(source)), image_(source_->fields().front()) {}

  [[nodiscard]] std::int64_t rows() const override { return source_->rows(); }
  [[nodiscard]] std::vector<Field> fields() const override { return source_->fields(); }
  [[nodiscard]] std::int64_t classes() const override { return source_->classes(); }
  [[nodiscard]] std::vector<std::string> class_names() const override {
    return source_->class_names();
  }
  [[nodiscard]] std::string file_of(std::int64_t row) const override {
    return source().file_of(row);
  }
  [[nodiscard]] InputOptions input_options() const override { return source_->input_options(); }
  [[nodiscard]] std::optional<std::int64_t> label(std::int64_t row) const override {
    return source_->label(row);
  }
  [[nodiscard]] std::string fingerprint() const override { return source_->fingerprint(); }

 protected:
  [[nodiscard]] const Dataset& source() const { return *source_; }
  [[nodiscard]] Size2d source_size() const {
    return {static_cast<int>(image_.shape[0]), static_cast<int>(image_.shape[1])};
  }
  [[nodiscard]] std::int64_t pixel_bytes() const { return image_.shape[2] * size_of(image_.dtype); }

  /// Writes the label, and returns the image.
  [[nodiscard]] std::vector<std::uint8_t> read_source(const RowRequest& request,
                                                      std::span<std::byte> label) const {
    std::vector<std::uint8_t> image(image_.shape[0] * image_.shape[1] * pixel_bytes());
    source_->read(request, std::array{std::as_writable_bytes(std::span(image)), label});
    return image;
  }

 private:
  std::shared_ptr<const Dataset> source_;
  Field image_;
};

class PaddedCrops final : public ImageTransform {
 public:
  PaddedCrops(std::shared_ptr<const Dataset> source, bool flip)
      : ImageTransform(std::move(source)), flip_(flip) {}

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    if (request.purpose != Purpose::train) {
      source().read(request, destinations);
      return;
    }
    const std::vector<std::uint8_t> image = read_source(request, destinations[1]);
    const Box box = random_padded_crop(source_size(), request.random_key);
    const bool mirrored = flip_ && random_flip(request.random_key);
    const std::int64_t pixel = pixel_bytes();
    const int first = std::max(0, -box.left);
    const int end = box.width - std::max(0, box.left);
    std::memset(destinations[0].data(), 0, destinations[0].size());
    for (std::int64_t y = std::max(0, -box.top); y < box.height - std::max(0, box.top); ++y) {
      const std::uint8_t* const from = image.data() + (y + box.top) * box.width * pixel;
      std::byte* const to = destinations[0].data() + y * box.width * pixel;
      if (!mirrored) {
        std::memcpy(to + first * pixel, from + (first + box.left) * pixel, (end - first) * pixel);
        continue;
      }
      for (int x = first; x < end; ++x) {
        std::memcpy(to + (box.width - 1 - x) * pixel, from + (x + box.left) * pixel, pixel);
      }
    }
  }

 private:
  bool flip_;
};

class Resized final : public ImageTransform {
 public:
  Resized(std::shared_ptr<const Dataset> source, Size2d size, const DatasetOptions& options)
      : ImageTransform(std::move(source)),
        size_(size),
        resampler_(centre_crop(source_size(), size, options.crop_fraction.value_or(1)),
                   options.interpolation) {}

  [[nodiscard]] std::vector<Field> fields() const override {
    std::vector<Field> fields = source().fields();
    fields.front().shape = {size_.height, size_.width, pixel_bytes()};
    return fields;
  }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    const std::vector<std::uint8_t> image = read_source(request, destinations[1]);
    const Box box = resampler_.source();
    const std::int64_t stride = source_size().width * pixel_bytes();
    resampler_.run({image.data() + box.top * stride + box.left * pixel_bytes(), stride},
                   static_cast<int>(pixel_bytes()),
                   reinterpret_cast<std::uint8_t*>(destinations[0].data()));
  }

 private:
  Size2d size_;
  Resampler resampler_;
};

class GreyAsRgb final : public ImageTransform {
 public:
  using ImageTransform::ImageTransform;

  [[nodiscard]] std::vector<Field> fields() const override {
    std::vector<Field> fields = source().fields();
    fields.front().shape[2] = 3;
    return fields;
  }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    const std::vector<std::uint8_t> grey = read_source(request, destinations[1]);
    const std::int64_t sample = pixel_bytes();
    for (std::int64_t i = 0; i < std::ssize(destinations[0]) / sample; ++i) {
      std::memcpy(&destinations[0][i * sample], &grey[i / 3 * sample], sample);
    }
  }
};

std::shared_ptr<const Dataset> transformed_split(std::shared_ptr<const Dataset> rows,
                                                 const DatasetOptions& options) {
  const Field image = rows->fields().front();
  const Shape& shape = image.shape;
  const bool other_size = options.image_size && (options.image_size->height != shape[0] ||
                                                 options.image_size->width != shape[1]);
  const bool resizes =
      image.dtype == DType::uint8 && (other_size || options.crop_fraction.value_or(1) < 1);
  if (!resizes && !options.augment) {
    return rows;
  }
  if (std::max(shape[0], shape[1]) > kMaxImageSide ||
      (resizes && shape[2] > kMaxResampledChannels)) {
    support::fail<DataError>(
        "images of {} cannot be cropped or resized: the limits are {} pixels a side and, to "
        "resize, {} channels; use them as they are",
        to_string(shape), kMaxImageSide, kMaxResampledChannels);
  }
  if (options.augment) {
    rows = std::make_shared<PaddedCrops>(std::move(rows), options.flip);
  }
  if (resizes) {
    const Size2d own{static_cast<int>(shape[0]), static_cast<int>(shape[1])};
    rows = std::make_shared<Resized>(std::move(rows), options.image_size.value_or(own), options);
  }
  return rows;
}

}  // namespace

Splits transformed(Splits splits, const DatasetOptions& options) {
  const Field image = splits.train->fields().front();
  for (std::shared_ptr<const Dataset>* rows : {&splits.train, &splits.test}) {
    if (*rows) {
      *rows = transformed_split(*rows, options);
    }
    if (*rows && image.shape[2] == 1 && options.channels == 3) {
      *rows = std::make_shared<GreyAsRgb>(*rows);
    }
  }
  if (!splits.crop_fraction && image.dtype == DType::uint8) {
    splits.crop_fraction = options.crop_fraction.value_or(1);
  }
  return splits;
}

}  // namespace millrace::data
