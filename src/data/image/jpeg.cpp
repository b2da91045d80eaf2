#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>  // jpeglib.h needs FILE.

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "data/image/decoder.hpp"
#include "support/text.hpp"

#ifndef LIBJPEG_TURBO_VERSION
#error "Millrace needs libjpeg-turbo, which can decode a part of an image"
#endif

namespace millrace::data {
namespace {

/// Encoders write about ten scans. Each is a pass over the whole image and may take only a few
/// bytes, so without a limit a small file could take very long to decode.
constexpr int kMaxJpegScans = 500;
/// Huffman coding spends at least a bit on each block of 8 x 8, and subsampling at most quarters
/// the number of blocks.
constexpr std::int64_t kMaxPixelsInAJpegByte = 8 * 64 * 4;
/// Chroma is interpolated from its neighbours, so the edge of a cropped row would differ.
constexpr int kChromaMargin = 4;

/// Adobe's files hold the inks inverted. Like Pillow, this takes all files to be Adobe's.
void inks_to_rgb(std::uint8_t* row, std::int64_t pixels) {
  for (std::int64_t x = 0; x < pixels; ++x) {
    const int light = row[4 * x + 3];
    for (int channel = 0; channel < 3; ++channel) {
      const int ink = 255 - row[4 * x + channel];
      row[3 * x + channel] = static_cast<std::uint8_t>(light - (ink * light + 127) / 255);
    }
  }
}

class JpegDecoder final : public ImageDecoder {
 public:
  using ImageDecoder::ImageDecoder;
  ~JpegDecoder() override { jpeg_destroy_decompress(&info_); }

  void read_header() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    progress_.progress_monitor = on_progress;
    guarded([this] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes().data()), bytes().size());
      jpeg_read_header(&info_, TRUE);
    });
    set_size(info_.image_height, info_.image_width,
             info_.arith_code != 0 ? kMaxImagePixels : std::ssize(bytes()) * kMaxPixelsInAJpegByte);
    // Decoding stops below the crop, and whether a file is sound must not depend on the crop.
    const std::string_view header(bytes().data(), bytes().size() - info_.src->bytes_in_buffer);
    const std::size_t end = bytes().rfind("\xFF\xD9");
    if (end == std::string::npos || end < header.size()) {
      reject("it is truncated");
    }
    if (header.find("Exif") != std::string_view::npos) {
      set_orientation(exif_orientation(bytes()));
    }
  }

  [[nodiscard]] int most_reduction() const override { return 8; }

 private:
  [[nodiscard]] DecodedPixels decode_stored(const Box& box, int reduction) override {
    const bool inks = info_.num_components == 4;
    info_.out_color_space = inks ? JCS_CMYK : JCS_RGB;
    info_.scale_num = 1;
    info_.scale_denom = reduction;
    JDIMENSION left = std::max(box.left - kChromaMargin, 0);
    guarded([&] {
      jpeg_start_decompress(&info_);
      JDIMENSION width =
          std::min<JDIMENSION>(box.left + box.width + kChromaMargin, info_.output_width) - left;
      jpeg_crop_scanline(&info_, &left, &width);  // Moves `left` back to the start of a block.
      jpeg_skip_scanlines(&info_, box.top);
    });
    const std::int64_t stride = std::int64_t{info_.output_width} * info_.output_components;
    auto storage = std::make_unique_for_overwrite<std::uint8_t[]>(box.height * stride);
    std::uint8_t* const rows = storage.get();
    guarded([&] {
      for (int y = 0; y < box.height; ++y) {
        JSAMPROW row = rows + y * stride;
        if (jpeg_read_scanlines(&info_, &row, 1) != 1) {
          ERREXIT(&info_, JERR_TOO_LITTLE_DATA);
        }
        if (inks) {
          inks_to_rgb(row, info_.output_width);
        }
      }
    });
    return {std::move(storage), {rows + 3 * (box.left - std::int64_t{left}), stride}};
  }

  /// libjpeg leaves by longjmp, so `calls` may hold nothing that has a destructor.
  template <typename Calls>
  [[gnu::noinline]] void guarded(const Calls& calls) {
    if (setjmp(escape_) != 0) {
      reject(cause_.data());
    }
    calls();
  }

  static JpegDecoder& owner_of(j_common_ptr info) {
    return *static_cast<JpegDecoder*>(info->client_data);
  }

  [[noreturn]] static void on_error(j_common_ptr info) {
    info->err->format_message(info, owner_of(info).cause_.data());
    std::longjmp(owner_of(info).escape_, 1);
  }

  /// Like Pillow, it lets libjpeg make up for stray bytes, which many cameras' files have.
  static void on_message(j_common_ptr info, int /*level*/) {
    if (info->err->msg_code == JWRN_JPEG_EOF) {
      on_error(info);
    }
  }

  static void on_progress(j_common_ptr info) {
    JpegDecoder& self = owner_of(info);
    if (self.info_.input_scan_number > kMaxJpegScans) {
      std::snprintf(self.cause_.data(), self.cause_.size(), "it has over %d scans", kMaxJpegScans);
      std::longjmp(self.escape_, 1);
    }
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf escape_{};
  std::array<char, JMSG_LENGTH_MAX> cause_{};
};

}  // namespace

std::unique_ptr<ImageDecoder> open_jpeg(const std::string& path, std::string bytes) {
  auto decoder = std::make_unique<JpegDecoder>(path, std::move(bytes));
  decoder->read_header();
  return decoder;
}

}  // namespace millrace::data
