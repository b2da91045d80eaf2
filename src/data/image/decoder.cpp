#include "data/image/decoder.hpp"

#include <algorithm>
#include <string_view>

#include "core/text.hpp"

namespace millrace::data {
namespace {

constexpr std::string_view kJpegSignature = "\xFF\xD8\xFF";
constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1A\n";

}  // namespace

void ImageDecoder::set_size(std::int64_t height, std::int64_t width, std::int64_t most_pixels) {
  if (std::max(height, width) > kMaxImageSide || height * width > kMaxImagePixels) {
    core::fail<DataError>(
        "the image '{}' claims {}x{} pixels, and the limits are {} a side and {} in all; shrink or "
        "remove it",
        path_, height, width, kMaxImageSide, kMaxImagePixels);
  }
  if (height * width > most_pixels) {
    reject(fmt::format("{} bytes cannot hold the {}x{} pixels that it claims", bytes_.size(),
                       height, width));
  }
  size_ = {static_cast<int>(height), static_cast<int>(width)};
}

void ImageDecoder::reject(const std::string& cause) const {
  core::fail<DataError>("the image '{}' is damaged: {}; replace or remove it", path_, cause);
}

bool looks_like_image(const InputFile& file) {
  const std::string head = file.head(kPngSignature.size());
  return head.starts_with(kJpegSignature) || head.starts_with(kPngSignature);
}

std::unique_ptr<ImageDecoder> open_image(const std::string& path) {
  const InputFile file(path);
  if (file.size() > kMaxImageFileBytes) {
    core::fail<DataError>("the image '{}' has {}, and the limit is {}; shrink or remove it", path,
                          core::format_bytes(file.size()), core::format_bytes(kMaxImageFileBytes));
  }
  std::string bytes = file.head(file.size());
  if (bytes.starts_with(kJpegSignature)) {
    return open_jpeg(path, std::move(bytes));
  }
  if (bytes.starts_with(kPngSignature)) {
    return open_png(path, std::move(bytes));
  }
  if (bytes.empty()) {
    core::fail<DataError>("the image '{}' is empty; replace or remove it", path);
  }
  core::fail<DataError>("the image '{}' is neither JPEG nor PNG; convert or remove it", path);
}

}  // namespace millrace::data
