#include <algorithm>
#include <filesystem>

#include <millrace/data.hpp>

#include "data/class_names.hpp"
#include "data/formats.hpp"
#include "data/image/decoder.hpp"
#include "data/safetensors_header.hpp"
#include "data/transformed.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

constexpr const char* kDataFormats =
    "give a folder with a folder of images for each class, a folder of CIFAR's binary "
    "files (data_batch_1.bin or train.bin) or of IDX files (train-images-idx3-ubyte, "
    "train-labels-idx1-ubyte; gzipped or not), or a safetensors file with 'images' and 'labels'";

void check_dataset_options(const DatasetOptions& options) {
  constexpr int kMostSide = 8192;
  constexpr double kLeastFraction = 0.01;
  const Size2d size = options.image_size.value_or(1);
  if (std::min(size.height, size.width) < 1 || std::max(size.height, size.width) > kMostSide) {
    support::fail("images cannot be resized to {}x{}; make each side from 1 to {}", size.height,
                  size.width, kMostSide);
  }
  const double fraction = options.crop_fraction.value_or(1);
  if (!(fraction >= kLeastFraction && fraction <= 1)) {
    support::fail("the crop fraction cannot be {}; make it from {} to 1", fraction, kLeastFraction);
  }
  if (options.dtype && options.dtype != DType::uint8 && options.dtype != DType::float32) {
    support::fail("images cannot be read as {}; ask for uint8 or float32",
                  to_string(*options.dtype));
  }
  data::check_class_names(options.class_names, data::kModelClasses);
}

Splits open_data_folder(const std::string& path, const DatasetOptions& options) {
  try {
    if (options.unlabelled) {
      return data::open_unlabelled_images(path, options);
    }
    if (const std::optional<Splits> idx = data::open_idx_folder(path)) {
      return data::transformed(*idx, options);
    }
    if (const std::optional<Splits> cifar = data::open_cifar_folder(path, options.class_names)) {
      return data::transformed(*cifar, options);
    }
    if (const std::optional<Splits> images = data::open_image_folder(path, options)) {
      return *images;
    }
  } catch (const std::filesystem::filesystem_error& error) {
    support::fail<DataError>("cannot list '{}': {}; check its permissions", error.path1().string(),
                             error.code().message());
  }
  support::fail<DataError>("the folder '{}' holds no data set; {}", path, kDataFormats);
}

Splits open_data_file(const std::string& path, const DatasetOptions& options) {
  const support::InputFile file(path);
  if (options.unlabelled) {
    return data::open_unlabelled_images(path, options);
  }
  if (data::is_cifar_file(path) && file.head(10).find("{\"", 8) == std::string::npos) {
    support::fail<DataError>("'{}' is one file of CIFAR; give the folder that holds it", path);
  }
  if (data::looks_like_safetensors(file)) {
    return data::transformed(data::open_safetensors_dataset(path), options);
  }
  if (data::looks_like_image(file)) {
    support::fail<DataError>(
        "'{}' is one image; give the folder that holds a folder for each class", path);
  }
  if (data::looks_like_idx(path)) {
    support::fail<DataError>("'{}' is one IDX file; give the folder that holds images and labels",
                             path);
  }
  if (file.head(2) == "\x1F\x8B" || file.head(4) == "PK\x03\x04" || path.ends_with(".tar")) {
    support::fail<DataError>("'{}' is an archive; unpack it, and {}", path, kDataFormats);
  }
  support::fail<DataError>("'{}' is in no known format; {}", path, kDataFormats);
}

}  // namespace

Splits open_dataset(const std::string& path, const DatasetOptions& options) {
  check_dataset_options(options);
  std::error_code reported_when_opened;
  return std::filesystem::is_directory(path, reported_when_opened) ? open_data_folder(path, options)
                                                                   : open_data_file(path, options);
}

}  // namespace millrace
