#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <new>

#include "data/image/decoder.hpp"

namespace millrace::data {
namespace {

/// Deflate shrinks bytes at most 1032 times.
constexpr std::int64_t kMaxBitsInAPngByte = 8 * 1032;

class PngDecoder final : public ImageDecoder {
 public:
  using ImageDecoder::ImageDecoder;
  ~PngDecoder() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  void read_header() {
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, on_warning);
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) {
      throw std::bad_alloc();
    }
    guarded([this] {
      png_set_read_fn(png_, this, on_read);
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // set_size has stricter ones.
      // Text and colour profiles change no pixel here, and may be compressed without bound.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_read_info(png_, info_);
    });
    const int pixel_bits = png_get_bit_depth(png_, info_) * png_get_channels(png_, info_);
    set_size(png_get_image_height(png_, info_), png_get_image_width(png_, info_),
             std::ssize(bytes()) * kMaxBitsInAPngByte / pixel_bits);
  }

  /// Transparency is dropped and not blended, and 16 bits keep their upper 8.
  [[nodiscard]] DecodedPixels decode(const Box& box, int /*reduction*/) override {
    const std::int64_t stride = std::int64_t{3} * size().width;
    auto storage = std::make_unique_for_overwrite<std::uint8_t[]>(size().height * stride);
    std::uint8_t* const rows = storage.get();
    guarded([&] {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_strip_alpha(png_);
      png_set_gray_to_rgb(png_);
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      if (png_get_rowbytes(png_, info_) != static_cast<std::size_t>(stride)) {
        png_error(png_, "its pixels do not convert to RGB");
      }
      for (int pass = 0; pass < passes; ++pass) {
        for (int y = 0; y < size().height; ++y) {
          png_read_row(png_, rows + y * stride, nullptr);
        }
      }
    });
    return {std::move(storage), {rows + box.top * stride + std::int64_t{3} * box.left, stride}};
  }

 private:
  /// libpng leaves by longjmp, so `calls` may hold nothing that has a destructor.
  template <typename Calls>
  [[gnu::noinline]] void guarded(const Calls& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) {
      reject(cause_.data());
    }
    calls();
  }

  static void on_read(png_structp png, png_bytep destination, std::size_t count) {
    auto& self = *static_cast<PngDecoder*>(png_get_io_ptr(png));
    if (count > self.bytes().size() - self.read_) {
      png_error(png, "it is truncated");
    }
    std::memcpy(destination, self.bytes().data() + self.read_, count);
    self.read_ += count;
  }

  [[noreturn]] static void on_error(png_structp png, png_const_charp cause) {
    auto& self = *static_cast<PngDecoder*>(png_get_error_ptr(png));
    std::snprintf(self.cause_.data(), self.cause_.size(), "%s", cause);
    png_longjmp(png, 1);
  }

  static void on_warning(png_structp /*png*/, png_const_charp /*message*/) {}

  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::size_t read_ = 0;
  std::array<char, 200> cause_{};
};

}  // namespace

std::unique_ptr<ImageDecoder> open_png(const std::string& path, std::string bytes) {
  auto decoder = std::make_unique<PngDecoder>(path, std::move(bytes));
  decoder->read_header();
  return decoder;
}

}  // namespace millrace::data
