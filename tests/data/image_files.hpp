#pragma once

// JPEG and PNG files, encoded by their own libraries.

#include <cstdint>
#include <cstdio>  // jpeglib.h needs FILE.
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include <jpeglib.h>
#include <png.h>

namespace millrace::test {

using Bytes = std::vector<std::uint8_t>;

struct Picture {
  int height = 0;
  int width = 0;
  int channels = 0;
  Bytes pixels{};
};

inline Picture plain_picture(int height, int width, const Bytes& pixel) {
  Picture picture{height, width, static_cast<int>(pixel.size())};
  for (int i = 0; i < height * width; ++i) {
    picture.pixels.insert(picture.pixels.end(), pixel.begin(), pixel.end());
  }
  return picture;
}

inline Picture noise_picture(int height, int width, unsigned seed, int channels = 3) {
  Picture picture{height, width, channels, Bytes(height * width * channels)};
  std::minstd_rand random(seed + 1);
  for (std::uint8_t& value : picture.pixels) {
    value = random() >> 8U;
  }
  return picture;
}

struct JpegSettings {
  int across = 2;  ///< This and the next say how much chroma is subsampled.
  int down = 2;
  bool progressive = false;
  bool ycck = false;
};

/// Four channels are inks as Adobe stores them: 255 is none.
inline std::string jpeg_contents(Picture picture, const JpegSettings& settings = {}) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &bytes, &size);
  info.image_height = picture.height;
  info.image_width = picture.width;
  info.input_components = picture.channels;
  info.in_color_space = picture.channels == 1   ? JCS_GRAYSCALE
                        : picture.channels == 3 ? JCS_RGB
                                                : JCS_CMYK;
  jpeg_set_defaults(&info);
  jpeg_set_quality(&info, 100, TRUE);
  if (settings.ycck) {
    jpeg_set_colorspace(&info, JCS_YCCK);
  }
  if (picture.channels == 3) {
    info.comp_info[0].h_samp_factor = settings.across;
    info.comp_info[0].v_samp_factor = settings.down;
  }
  if (settings.progressive) {
    jpeg_simple_progression(&info);
  }
  jpeg_start_compress(&info, TRUE);
  for (int y = 0; y < picture.height; ++y) {
    JSAMPROW row = &picture.pixels[y * picture.width * picture.channels];
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::string contents(bytes, bytes + size);
  std::free(bytes);
  return contents;
}

/// Grey or RGB; an even number of channels ends with alpha.
inline std::string png_contents(const Picture& picture) {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(picture.width),
                  .height = static_cast<png_uint_32>(picture.height),
                  .format = (picture.channels > 2 ? PNG_FORMAT_FLAG_COLOR : 0U) |
                            (picture.channels % 2 == 0 ? PNG_FORMAT_FLAG_ALPHA : 0U),
                  .flags = PNG_IMAGE_FLAG_FAST};
  std::string contents(2 * picture.pixels.size() + 1024, '\0');
  png_alloc_size_t size = contents.size();
  png_image_write_to_memory(&image, contents.data(), &size, 0, picture.pixels.data(), 0, nullptr);
  return contents.substr(0, size);
}

/// A grey PGM file with 16 bits in each pixel.
inline std::string deep_contents(int height, int width, const std::vector<int>& pixels) {
  std::string contents = "P5 " + std::to_string(width) + " " + std::to_string(height) + " 65535\n";
  for (const int pixel : pixels) {
    contents += {static_cast<char>(pixel / 256), static_cast<char>(pixel % 256)};
  }
  return contents;
}

/// The JPEG file with EXIF data that holds an orientation alone.
inline std::string with_orientation(std::string jpeg, int code) {
  using namespace std::string_literals;
  return jpeg.insert(2,
                     "\xFF\xE1\0\x22"
                     "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s +
                         static_cast<char>(code) + std::string(6, '\0'));
}

}  // namespace millrace::test
