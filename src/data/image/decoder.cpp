#include "data/image/decoder.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "support/text.hpp"

namespace millrace::data {
namespace {

struct Signature {
  std::size_t offset;
  std::string_view bytes;
  std::string_view format;
};

/// GraphicsMagick could tell too, but it would also take scripts and vector formats, which read
/// other files or start programs.
constexpr std::array<Signature, 13> kSignatures{{{0, "\xFF\xD8\xFF", "JPEG"},
                                                 {0, "\x89PNG\r\n\x1A\n", "PNG"},
                                                 {8, "WEBPVP8", "WEBP"},
                                                 {0, {"II*\0", 4}, "TIFF"},
                                                 {0, {"MM\0*", 4}, "TIFF"},
                                                 {0, "GIF8", "GIF"},
                                                 {0, "BM", "BMP"},
                                                 {0, "P1", "PNM"},
                                                 {0, "P2", "PNM"},
                                                 {0, "P3", "PNM"},
                                                 {0, "P4", "PNM"},
                                                 {0, "P5", "PNM"},
                                                 {0, "P6", "PNM"}}};
constexpr std::size_t kSignatureBytes = 16;
/// A signature this short proves little, because a text file may start with the same bytes.
constexpr std::size_t kWeakSignature = 2;

/// A 16-bit image that is no brighter than this would keep only 4 bits if it became bytes.
constexpr float kDarkestForBytes = 1.0F / 16;

const Signature* signature_of(std::string_view bytes) {
  const auto* found = std::find_if(kSignatures.begin(), kSignatures.end(), [&](const auto& one) {
    return bytes.substr(std::min(one.offset, bytes.size())).starts_with(one.bytes);
  });
  return found == kSignatures.end() ? nullptr : found;
}

/// How an EXIF orientation maps the upright image to the stored one: first swap, then mirror.
struct Turn {
  explicit Turn(int code)
      : swaps(code >= 5),
        mirrors_rows(code == 3 || code == 4 || code == 6 || code == 7),
        mirrors_columns(code == 2 || code == 3 || code == 7 || code == 8) {}

  bool swaps;
  bool mirrors_rows;
  bool mirrors_columns;
};

/// A dense upright copy of a stored box, with each sample converted.
template <typename From, typename Convert>
DecodedPixels upright_copy(PixelView pixels, const Box& stored, Turn turn, Convert convert) {
  using To = decltype(convert(From{}));
  const std::int64_t height = turn.swaps ? stored.width : stored.height;
  const std::int64_t width = turn.swaps ? stored.height : stored.width;
  const std::int64_t stride = 3 * width * std::int64_t{sizeof(To)};
  auto storage = std::make_unique_for_overwrite<std::uint8_t[]>(height * stride);
  auto* to = reinterpret_cast<To*>(storage.get());
  for (std::int64_t y = 0; y < height; ++y) {
    for (std::int64_t x = 0; x < width; ++x) {
      std::int64_t row = turn.swaps ? x : y;
      std::int64_t column = turn.swaps ? y : x;
      row = turn.mirrors_rows ? stored.height - 1 - row : row;
      column = turn.mirrors_columns ? stored.width - 1 - column : column;
      const From* from = reinterpret_cast<const From*>(pixels.first + row * pixels.stride);
      to = std::transform(from + 3 * column, from + 3 * column + 3, to, convert);
    }
  }
  const PixelView view{storage.get(), stride};
  return {std::move(storage), view};
}

}  // namespace

Size2d ImageDecoder::size() const {
  return Turn(orientation_).swaps ? Size2d(size_.width, size_.height) : size_;
}

DecodedPixels ImageDecoder::decode(const Box& box, int reduction, DType dtype) {
  const Turn turn(orientation_);
  const auto shrunk = [&](int side) { return (side + reduction - 1) / reduction; };
  Box stored = turn.swaps ? Box{box.left, box.top, box.width, box.height} : box;
  if (turn.mirrors_rows) {
    stored.top = shrunk(size_.height) - stored.top - stored.height;
  }
  if (turn.mirrors_columns) {
    stored.left = shrunk(size_.width) - stored.left - stored.width;
  }
  const bool floats = dtype == DType::float32;
  if (is_deep() && !floats) {
    require_bright();
  }
  DecodedPixels pixels = decode_stored(stored, reduction);
  const auto same = [](auto sample) { return sample; };
  if (floats != is_deep()) {
    const auto to_float = [](std::uint8_t sample) { return static_cast<float>(sample) / 255; };
    const auto to_byte = [](float x) { return static_cast<std::uint8_t>(std::lround(255 * x)); };
    return floats ? upright_copy<std::uint8_t>(pixels.view, stored, turn, to_float)
                  : upright_copy<float>(pixels.view, stored, turn, to_byte);
  }
  if (orientation_ == 1) {
    return pixels;
  }
  return floats ? upright_copy<float>(pixels.view, stored, turn, same)
                : upright_copy<std::uint8_t>(pixels.view, stored, turn, same);
}

void ImageDecoder::require_bright() const {
  if (brightest() > 0 && brightest() <= kDarkestForBytes) {
    support::fail<UnreadableImage>(
        "the image '{}' has 16 bits and uses only the lowest 12, so it would be nearly black "
        "among 8-bit images; give all images one depth, and train on those",
        path_);
  }
}

void ImageDecoder::set_size(std::int64_t height, std::int64_t width, std::int64_t most_pixels) {
  if (std::max(height, width) > kMaxImageSide || height * width > kMaxImagePixels) {
    support::fail<UnreadableImage>(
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
  support::fail<UnreadableImage>("the image '{}' is damaged: {}; replace or remove it", path_,
                                 cause);
}

bool looks_like_image(const support::InputFile& file) {
  const Signature* signature = signature_of(file.head(kSignatureBytes));
  return signature != nullptr && signature->bytes.size() > kWeakSignature;
}

std::unique_ptr<ImageDecoder> open_image(const std::string& path) {
  const support::InputFile file(path);
  if (file.size() > kMaxImageFileBytes) {
    support::fail<UnreadableImage>(
        "the image '{}' has {}, and the limit is {}; shrink or remove it", path,
        support::format_bytes(file.size()), support::format_bytes(kMaxImageFileBytes));
  }
  std::string bytes = file.head(file.size());
  if (const Signature* signature = signature_of(bytes)) {
    return signature->format == "JPEG"
               ? open_jpeg(path, std::move(bytes))
               : open_with_magick(path, std::move(bytes), std::string(signature->format));
  }
  if (bytes.empty()) {
    support::fail<UnreadableImage>("the image '{}' is empty; replace or remove it", path);
  }
  support::fail<UnreadableImage>("the image '{}' is not {}; convert or remove it", path,
                                 kImageFormats);
}

}  // namespace millrace::data
