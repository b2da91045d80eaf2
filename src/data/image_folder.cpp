#include <algorithm>
#include <cstring>

#include "core/text.hpp"
#include "data/class_names.hpp"
#include "data/folder.hpp"
#include "data/formats.hpp"
#include "data/image/crops.hpp"
#include "data/image/decoder.hpp"
#include "data/image/resample.hpp"
#include "data/image_list.hpp"
#include "data/transformed.hpp"

namespace millrace::data {
namespace {

namespace fs = std::filesystem;

constexpr int kPhotoSide = 224;
constexpr double kPhotoCropFraction = 0.875;
/// That of STL-10, the largest of the data sets that are trained on with padded crops.
constexpr int kLargestSmallSide = 96;
constexpr std::int64_t kImagesToProbe = 32;

/// ITU-R 601, rounded as Pillow's mode "L" is.
void convert_to_grey(std::span<const std::uint8_t> rgb, std::uint8_t* grey) {
  for (std::size_t at = 0; at < rgb.size(); at += 3) {
    *grey++ = (19595 * rgb[at] + 38470 * rgb[at + 1] + 7471 * rgb[at + 2] + 32768) >> 16;
  }
}

/// Reads a file whenever its row is wanted, and of it only the part that the crop needs.
class ImageFolder final : public Dataset {
 public:
  /// All of `options` is filled in.
  ImageFolder(ImageList images, DatasetOptions options)
      : images_(std::move(images)), options_(std::move(options)), size_(*options_.image_size) {}

  [[nodiscard]] std::int64_t rows() const override { return images_.size(); }
  [[nodiscard]] std::vector<Field> fields() const override {
    return {{"images", DType::uint8, {size_.height, size_.width, *options_.channels}},
            {"labels", DType::int64, {}}};
  }
  [[nodiscard]] std::int64_t classes() const override { return std::ssize(options_.class_names); }
  [[nodiscard]] std::vector<std::string> class_names() const override {
    return options_.class_names;
  }
  /// ImageNet's, which pretrained weights expect.
  [[nodiscard]] InputOptions input_options() const override {
    if (options_.channels == 1) {
      return {DType::uint8, {0.449F}, {0.226F}};
    }
    return {DType::uint8, {0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};
  }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    auto* const image = reinterpret_cast<std::uint8_t*>(destinations[0].data());
    if (options_.channels == 1) {
      std::vector<std::uint8_t> rgb(3 * destinations[0].size());
      read_rgb(request, rgb.data());
      convert_to_grey(rgb, image);
    } else {
      read_rgb(request, image);
    }
    const std::int64_t label = images_.label(request.row);
    std::memcpy(destinations[1].data(), &label, sizeof(label));
  }

 private:
  void read_rgb(const RowRequest& request, std::uint8_t* rgb) const {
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
    resampler.run(image->decode(resampler.source(), reduction).view, 3, rgb);
  }

  ImageList images_;
  DatasetOptions options_;
  Size2d size_;
};

/// The size of the images, if a sample of them shares a small one.
std::optional<Size2d> small_size_of(const ImageList& images) {
  std::optional<Size2d> shared;
  const std::int64_t count = std::min(kImagesToProbe, images.size());
  for (std::int64_t i = 0; i < count; ++i) {
    try {
      const Size2d size = open_image(images.path(i * images.size() / count))->size();
      if (std::max(size.height, size.width) > kLargestSmallSide ||
          !same_size(size, shared.value_or(size))) {
        return std::nullopt;
      }
      shared = size;
    } catch (const DataError&) {
      continue;  // It is reported, or skipped, when its row is read.
    }
  }
  return shared;
}

[[noreturn]] void refuse_without_classes(const fs::path& folder) {
  core::fail<DataError>(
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
    core::fail<DataError>(
        "each folder in '{}' is a class, but there is no image in {}; add images, or move that "
        "away",
        folder.string(), core::join(names, 5));
  }
}

Splits serve_images(ImageList train, ImageList test, const DatasetOptions& options) {
  const std::optional<Size2d> small = small_size_of(train);
  DatasetOptions own = options;
  own.image_size = options.image_size.value_or(small.value_or(kPhotoSide));
  own.channels = options.channels.value_or(3);
  const bool photos = !small || !same_size(*small, *own.image_size);
  own.augment = options.augment && photos;
  own.crop_fraction = options.crop_fraction.value_or(photos ? kPhotoCropFraction : 1);
  Splits splits{.train = std::make_shared<ImageFolder>(std::move(train), own)};
  if (test.size() > 0) {
    splits.test = std::make_shared<ImageFolder>(std::move(test), own);
  }
  return photos ? splits : transformed(splits, {.augment = options.augment, .flip = options.flip});
}

}  // namespace

std::optional<Splits> open_image_folder(const fs::path& folder, const DatasetOptions& options) {
  const SplitFolders folders = find_splits(folder);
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
  }
  ImageList test;
  if (!folders.test.empty()) {
    test = list_split(folders.test, named.class_names, known_as);
    if (test.size() == 0) {
      refuse_without_classes(folders.test);
    }
  }
  if (const std::int64_t channels = options.channels.value_or(3); channels != 1 && channels != 3) {
    core::fail("JPEG and PNG images cannot have {} channels; ask for 3 (RGB) or 1 (grey)",
               channels);
  }
  return serve_images(std::move(train), std::move(test), named);
}

}  // namespace millrace::data
