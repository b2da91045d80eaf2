#pragma once

// Image files as a viewer shows them: in RGB, upright, and on white where they are transparent.
// Formats are told apart by their content.

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "data/image/geometry.hpp"
#include "support/file.hpp"

namespace millrace::data {

inline constexpr int kMaxImageSide = 65500;
inline constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 27;
inline constexpr std::int64_t kMaxImageFileBytes = std::int64_t{512} << 20;

inline constexpr const char* kImageFormats = "JPEG, PNG, WebP, TIFF, BMP, GIF or PPM";

/// Three channels: bytes, or floats from 0 to 1.
struct DecodedPixels {
  std::unique_ptr<std::uint8_t[]> storage;
  PixelView view;
};

/// An image whose header has been read. Its failures are DataErrors that name the path.
class ImageDecoder {
 public:
  ImageDecoder(std::string path, std::string bytes)
      : path_(std::move(path)), bytes_(std::move(bytes)) {}
  ImageDecoder(const ImageDecoder&) = delete;
  ImageDecoder& operator=(const ImageDecoder&) = delete;
  virtual ~ImageDecoder() = default;

  /// The size once the image is turned upright.
  [[nodiscard]] Size2d size() const;
  /// Whether it has more than 8 bits in a channel.
  [[nodiscard]] virtual bool is_deep() const { return false; }
  /// The largest sample, from 0 to 1, if `is_deep()`.
  [[nodiscard]] virtual float brightest() const { return 1; }
  /// `decode` can shrink the image by any power of two up to this, which saves it work.
  [[nodiscard]] virtual int most_reduction() const { return 1; }
  /// The pixels in a box of the image, once that is shrunk, as uint8 or float32. Call it once.
  [[nodiscard]] DecodedPixels decode(const Box& box, int reduction, DType dtype);

 protected:
  /// The same for a box of the image as it is stored: as floats if it is deep, else as bytes.
  [[nodiscard]] virtual DecodedPixels decode_stored(const Box& box, int reduction) = 0;

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }
  /// Refuses a size past the limits, or with more than `most_pixels`, all that the file could hold.
  void set_size(std::int64_t height, std::int64_t width, std::int64_t most_pixels);
  /// EXIF's code, from 1 to 8. Any other counts as upright.
  void set_orientation(int code) { orientation_ = code >= 1 && code <= 8 ? code : 1; }
  [[noreturn]] void reject(const std::string& cause) const;

 private:
  void require_bright() const;

  std::string path_;
  std::string bytes_;
  Size2d size_ = 0;  ///< As stored.
  int orientation_ = 1;
};

/// Whether the file starts as one of kImageFormats does.
bool looks_like_image(const support::InputFile& file);

std::unique_ptr<ImageDecoder> open_image(const std::string& path);

/// The decoders among which `open_image` chooses.
std::unique_ptr<ImageDecoder> open_jpeg(const std::string& path, std::string bytes);
/// `format` is GraphicsMagick's name for it.
std::unique_ptr<ImageDecoder> open_with_magick(const std::string& path, std::string bytes,
                                               const std::string& format);
/// The code in a JPEG file's EXIF data, or 0.
int exif_orientation(std::string_view jpeg);

}  // namespace millrace::data
