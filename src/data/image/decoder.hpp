#pragma once

// JPEG and PNG files as RGB, told apart by their content.

#include <cstdint>
#include <memory>
#include <string>

#include "data/file.hpp"
#include "data/image/geometry.hpp"

namespace millrace::data {

inline constexpr int kMaxImageSide = 65500;
inline constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 27;
inline constexpr std::int64_t kMaxImageFileBytes = std::int64_t{512} << 20;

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

  [[nodiscard]] Size2d size() const { return size_; }
  /// `decode` can shrink the image by any power of two up to this, which saves it work.
  [[nodiscard]] virtual int most_reduction() const { return 1; }
  /// The RGB pixels in a box of the image, once that is shrunk. Call it once.
  [[nodiscard]] virtual DecodedPixels decode(const Box& box, int reduction) = 0;

 protected:
  [[nodiscard]] const std::string& bytes() const { return bytes_; }
  /// Refuses a size past the limits, or with more than `most_pixels`, all that the file could hold.
  void set_size(std::int64_t height, std::int64_t width, std::int64_t most_pixels);
  [[noreturn]] void reject(const std::string& cause) const;

 private:
  std::string path_;
  std::string bytes_;
  Size2d size_ = 0;
};

/// Whether the file starts as a JPEG or a PNG file does.
bool looks_like_image(const InputFile& file);

std::unique_ptr<ImageDecoder> open_image(const std::string& path);

/// What `open_image` chooses between.
std::unique_ptr<ImageDecoder> open_jpeg(const std::string& path, std::string bytes);
std::unique_ptr<ImageDecoder> open_png(const std::string& path, std::string bytes);

}  // namespace millrace::data
