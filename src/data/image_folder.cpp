#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/digest.hpp"
#include "data/class_names.hpp"
#include "data/folder.hpp"
#include "data/formats.hpp"
#include "data/image/crops.hpp"
#include "data/image/decoder.hpp"
#include "data/image/resample.hpp"
#include "data/image_list.hpp"
#include "data/split_folders.hpp"
#include "data/transformed.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;

constexpr int kPhotoSide = 224;
constexpr double kPhotoCropFraction = 0.875;
/// The side of STL-10's images, the largest that are usually trained on with padded crops.
constexpr int kLargestSmallSide = 96;
constexpr std::int64_t kImagesToProbe = 32;
/// Images that use at most 14 of their 16 bits are a sensor's counts rather than photos.
constexpr float kBrightestScan = 0.25F;

/// ITU-R 601, rounded as Pillow's mode "L" is.
std::uint8_t grey_of(const std::uint8_t* rgb) {
  return (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16;
}

float grey_of(const float* rgb) {
  return 0.299F * rgb[0] + 0.587F * rgb[1] + 0.114F * rgb[2];
}

/// An evenly spaced sample of the rows, from which the images' size and depth are judged.
std::vector<std::int64_t> probed_rows(const ImageList& images) {
  std::vector<std::int64_t> rows(std::min(kImagesToProbe, images.size()));
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    rows[i] = i * images.size() / std::ssize(rows);
  }
  return rows;
}

/// Reads a file whenever its row is wanted, and of it only the part that the crop needs.
class ImageFolder final : public Dataset {
 public:
  /// The caller has already replaced the defaults in `options` with values.
  ImageFolder(ImageList images, DatasetOptions options, InputOptions input)
      : images_(std::move(images)),
        options_(std::move(options)),
        input_(std::move(input)),
        size_(*options_.image_size) {}

  [[nodiscard]] std::int64_t rows() const override { return images_.size(); }
  [[nodiscard]] std::vector<Field> fields() const override {
    std::vector<Field> all{
        {"images", input_.dtype, {size_.height, size_.width, *options_.channels}}};
    if (!options_.unlabelled) {
      all.push_back({"labels", DType::int64, {}});
    }
    return all;
  }
  [[nodiscard]] std::int64_t classes() const override { return std::ssize(options_.class_names); }
  [[nodiscard]] std::vector<std::string> class_names() const override {
    return options_.class_names;
  }
  [[nodiscard]] InputOptions input_options() const override { return input_; }
  [[nodiscard]] std::optional<std::int64_t> label(std::int64_t row) const override {
    return options_.unlabelled ? std::nullopt : std::optional(images_.label(row));
  }
  [[nodiscard]] std::string file_of(std::int64_t row) const override { return images_.path(row); }

  /// Identifies the files, not the pixels, so that another crop or size counts as the same data.
  [[nodiscard]] std::string fingerprint() const override {
    core::Digest digest;
    digest.add_labels(*this);
    for (std::int64_t row = 0; row < rows(); ++row) {
      digest.add(images_.name(row));
    }
    for (const std::int64_t row : probed_rows(images_)) {
      try {
        digest.add(support::InputFile(images_.path(row)).head(1 << 20));
      } catch (const DataError&) {
        continue;  // It is reported, or skipped, when its row is read.
      }
    }
    return digest.text();
  }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    if (input_.dtype == DType::uint8) {
      read_image(request, reinterpret_cast<std::uint8_t*>(destinations[0].data()));
    } else {
      read_image(request, reinterpret_cast<float*>(destinations[0].data()));
    }
    if (const std::optional<std::int64_t> own = label(request.row)) {
      std::memcpy(destinations[1].data(), &*own, sizeof(*own));
    }
  }

 private:
  template <typename Sample>
  void read_image(const RowRequest& request, Sample* image) const {
    if (options_.channels == 3) {
      read_rgb(request, image);
      return;
    }
    std::vector<Sample> rgb(std::size_t{3} * size_.height * size_.width);
    read_rgb(request, rgb.data());
    for (std::size_t at = 0; at < rgb.size(); at += 3) {
      *image++ = grey_of(&rgb[at]);
    }
  }

  template <typename Sample>
  void read_rgb(const RowRequest& request, Sample* rgb) const {
    const std::unique_ptr<ImageDecoder> image = open_image(images_.path(request.row));
    Framing framing;
    int reduction = 1;
    if (options_.augment && request.purpose == Purpose::train) {
      const Box crop = random_resized_crop(image->size(), request.random_key);
      reduction = std::min(harmless_reduction(crop, size_), image->most_reduction());
      framing = stretched(reduced(crop, reduction), size_);
      framing.mirrored = options_.flip && random_flip(request.random_key);
    } else {
      framing = centre_crop(image->size(), size_, *options_.crop_fraction);
    }
    const Resampler resampler(framing, options_.interpolation);
    resampler.run(image->decode(resampler.source(), reduction, input_.dtype).view, 3, rgb);
  }

  ImageList images_;
  DatasetOptions options_;
  InputOptions input_;
  Size2d size_;
};

/// What a sample of the images shows.
struct ImageSample {
  std::optional<Size2d> small_size;  ///< Set if all are small and of one size.
  bool deep = false;                 ///< Some have more than 8 bits in a channel.
  /// Statistics of the samples in the images that have more than 8 bits.
  double count = 0;
  double sum = 0;
  double squares = 0;
  float brightest = 0;
};

void add_deep_samples(ImageDecoder& image, ImageSample& sample) {
  const Size2d size = image.size();
  const DecodedPixels pixels = image.decode({0, 0, size.height, size.width}, 1, DType::float32);
  const auto* values = reinterpret_cast<const float*>(pixels.view.first);
  for (const float value : std::span(values, std::size_t{3} * size.height * size.width)) {
    sample.count += 1;
    sample.sum += value;
    sample.squares += double{value} * value;
    sample.brightest = std::max(sample.brightest, value);
  }
  sample.deep = true;
}

ImageSample sample_of(const ImageList& images) {
  ImageSample sample;
  bool small = true;
  for (const std::int64_t row : probed_rows(images)) {
    try {
      const std::unique_ptr<ImageDecoder> image = open_image(images.path(row));
      const Size2d size = image->size();
      small = small && std::max(size.height, size.width) <= kLargestSmallSide &&
              same_size(size, sample.small_size.value_or(size));
      sample.small_size = small ? std::optional(size) : std::nullopt;
      if (image->is_deep()) {
        add_deep_samples(*image, sample);
      }
    } catch (const DataError&) {
      continue;  // It is reported, or skipped, when its row is read.
    }
  }
  return sample;
}

/// ImageNet's normalisation, which pretrained weights expect, unless that would leave scans flat.
InputOptions input_for(const ImageSample& sample, const DatasetOptions& options) {
  const DType dtype = options.dtype.value_or(sample.deep ? DType::float32 : DType::uint8);
  if (dtype == DType::float32 && sample.brightest > 0 && sample.brightest <= kBrightestScan) {
    const double mean = sample.sum / sample.count;
    const double variance = sample.squares / sample.count - mean * mean;
    return {dtype,
            {static_cast<float>(mean)},
            {static_cast<float>(variance > 1e-12 ? std::sqrt(variance) : mean)}};
  }
  if (options.channels == 1) {
    return {dtype, {0.449F}, {0.226F}};
  }
  return {dtype, {0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};
}

[[noreturn]] void refuse_without_classes(const fs::path& folder) {
  support::fail<DataError>(
      "'{}' holds no images in folders of their classes; move each image into a folder that is "
      "named for its class, such as '{}'",
      folder.string(), (folder / "cat/1.jpg").string());
}

/// The images of a split, each with the place of its class among `known`.
ImageList list_split(const fs::path& folder, const std::vector<std::string>& known,
                     const std::string& known_as) {
  const std::vector<std::string> names = list_folder(folder).folders;
  const std::vector<std::int64_t> labels = labels_of(names, folder, known, known_as);
  ImageList images;
  for (std::size_t i = 0; i < names.size(); ++i) {
    images.add_tree(folder / names[i], labels[i]);
  }
  return images;
}

/// A stray folder would take a label, and shift those of the classes after it.
void require_every_class(const fs::path& folder, const ImageList& images,
                         std::vector<std::string> names) {
  for (std::int64_t row = 0; row < images.size(); ++row) {
    names[images.label(row)].clear();
  }
  std::erase(names, "");
  if (!names.empty()) {
    support::fail<DataError>(
        "each folder in '{}' is a class, but there is no image in {}; add images, or move that "
        "away",
        folder.string(), support::join(names, 5));
  }
}

Splits serve_images(ImageList train, ImageList test, const DatasetOptions& options) {
  if (const std::int64_t channels = options.channels.value_or(3); channels != 1 && channels != 3) {
    support::fail("images from a folder cannot have {} channels; ask for 3 (RGB) or 1 (grey)",
                  channels);
  }
  const ImageSample sample = sample_of(train);
  const std::optional<Size2d>& small = sample.small_size;
  const InputOptions input = input_for(sample, options);
  DatasetOptions own = options;
  own.image_size = options.image_size.value_or(small.value_or(kPhotoSide));
  own.channels = options.channels.value_or(3);
  const bool photos = !small || !same_size(*small, *own.image_size);
  own.augment = options.augment && photos;
  own.crop_fraction = options.crop_fraction.value_or(photos ? kPhotoCropFraction : 1);
  Splits splits{.train = std::make_shared<ImageFolder>(std::move(train), own, input),
                .crop_fraction = own.crop_fraction};
  if (test.size() > 0) {
    splits.test = std::make_shared<ImageFolder>(std::move(test), own, input);
  }
  return photos ? splits : transformed(splits, {.augment = options.augment, .flip = options.flip});
}

}  // namespace

std::optional<Splits> open_image_folder(const fs::path& folder, const DatasetOptions& options) {
  const SplitFolders folders = find_splits(folder, options.class_names);
  DatasetOptions named = options;
  const bool own_names = options.class_names.empty();
  if (own_names) {
    named.class_names = list_folder(folders.train).folders;
  }
  const std::string known_as =
      own_names ? fmt::format("those of '{}'", folders.train.string()) : kModelClasses;
  ImageList train = list_split(folders.train, named.class_names, known_as);
  if (train.size() == 0) {
    if (!holds_images(folders.train)) {
      return std::nullopt;
    }
    refuse_without_classes(folders.train);
  }
  if (own_names) {
    check_class_names(named.class_names, "'" + folders.train.string() + "'");
    require_every_class(folders.train, train, named.class_names);
    if (named.class_names.size() == 1) {
      support::fail<DataError>(
          "'{}' has only the class '{}', so there is nothing to tell apart; labels come from "
          "folders alone, so move each image into a folder that is named for its class",
          folders.train.string(), named.class_names[0]);
    }
  }
  ImageList test;
  if (!folders.test.empty()) {
    test = list_split(folders.test, named.class_names, known_as);
    if (test.size() == 0) {
      refuse_without_classes(folders.test);
    }
  }
  return serve_images(std::move(train), std::move(test), named);
}

Splits open_unlabelled_images(const fs::path& path, const DatasetOptions& options) {
  ImageList images;
  images.add_unlabelled(path);
  if (images.size() == 0) {
    support::fail<DataError>(
        "there is no image in '{}' or below it; name an image, or their folder", path.string());
  }
  DatasetOptions plain = options;
  plain.augment = false;
  return serve_images(std::move(images), {}, plain);
}

}  // namespace millrace::data
