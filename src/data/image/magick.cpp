// Every format but JPEG, through GraphicsMagick.

#include <algorithm>
#include <cstdio>  // magick/api.h needs FILE.
#include <cstdlib>
#include <new>
#include <thread>

#include <magick/api.h>

#include "data/image/decoder.hpp"
#include "support/text.hpp"

static_assert(QuantumDepth >= 16, "Millrace needs a GraphicsMagick that keeps 16 bits");

namespace millrace::data {
namespace {

using OwnedImage = std::unique_ptr<Image, decltype(&DestroyImageList)>;

void start_magick() {
  [[maybe_unused]] static const bool started = [] {
    // On a thread of its own, because it sets the caller's number of OpenMP threads.
    std::thread([] { InitializeMagickEx(nullptr, MAGICK_OPT_NO_SIGNAL_HANDER, nullptr); }).join();
    return true;
  }();
}

/// Reads the first frame of a file, and keeps what went wrong.
class BlobReader {
 public:
  BlobReader(std::string_view bytes, const std::string& format) : bytes_(bytes) {
    start_magick();
    GetExceptionInfo(&problem_);
    info_ = CloneImageInfo(nullptr);
    // The prefix keeps it from choosing another decoder by the content.
    std::snprintf(info_->filename, MaxTextExtent, "%s:", format.c_str());
    std::snprintf(info_->magick, MaxTextExtent, "%s", format.c_str());
    info_->subrange = 1;
  }
  BlobReader(const BlobReader&) = delete;
  BlobReader& operator=(const BlobReader&) = delete;
  ~BlobReader() {
    DestroyImageInfo(info_);
    DestroyExceptionInfo(&problem_);
  }

  /// `header` and `whole` return null if the file is damaged.
  OwnedImage header() { return checked(PingBlob(info_, bytes_.data(), bytes_.size(), &problem_)); }
  OwnedImage whole() {
    return checked(BlobToImage(info_, bytes_.data(), bytes_.size(), &problem_));
  }

  [[nodiscard]] std::string cause() const {
    return problem_.reason != nullptr ? problem_.reason : "it cannot be decoded";
  }

 private:
  OwnedImage checked(Image* image) const {
    OwnedImage owned(image, DestroyImageList);
    if (problem_.severity >= ErrorException || problem_.severity == CorruptImageWarning) {
      owned.reset();
    }
    return owned;
  }

  std::string_view bytes_;
  ImageInfo* info_ = nullptr;
  ExceptionInfo problem_{};
};

/// GraphicsMagick passes this chunk over. A chunk is its size, its type, its data and a checksum.
std::string_view exif_of_png(std::string_view file) {
  for (std::size_t at = 8; at + 12 <= file.size();) {
    std::size_t size = 0;
    for (const char byte : file.substr(at, 4)) {
      size = size << 8U | static_cast<unsigned char>(byte);
    }
    if (file.substr(at + 4, 4) == "eXIf") {
      return file.substr(at + 8, size);
    }
    at += size + 12;
  }
  return {};
}

int orientation_of(Image& image, std::string_view png_exif = {}) {
  std::size_t size = 0;
  const unsigned char* data = GetImageProfile(&image, "EXIF", &size);
  std::string profile = data != nullptr ? std::string(data, data + size) : std::string(png_exif);
  // The parser wants the lead that JPEG gives EXIF data, and PNG and WebP do not.
  if (const std::string lead("Exif\0\0", 6); !profile.empty() && !profile.starts_with(lead)) {
    profile.insert(0, lead);
    SetImageProfile(&image, "EXIF", reinterpret_cast<const unsigned char*>(profile.data()),
                    profile.size());
  }
  const ImageAttribute* exif = GetImageAttribute(&image, "EXIF:Orientation");
  const auto code = exif != nullptr ? static_cast<int>(std::strtol(exif->value, nullptr, 10)) : 0;
  return code > 0 ? code : image.orientation;  // TIFF has the same codes in a tag of its own.
}

class MagickDecoder final : public ImageDecoder {
 public:
  using ImageDecoder::ImageDecoder;

  /// Decodes the whole image, because some formats have their orientation after the pixels.
  void read(const std::string& format) {
    BlobReader reader(bytes(), format);
    const auto take = [&](OwnedImage image) {
      if (!image) {
        reject(reader.cause());
      }
      set_size(static_cast<std::int64_t>(image->rows), static_cast<std::int64_t>(image->columns),
               kMaxImagePixels);
      image_ = std::move(image);
    };
    take(reader.header());  // Refuses a huge size before memory is taken for it.
    if (image_->depth > 16) {
      support::fail<UnreadableImage>(
          "the image '{}' has {} bits in a channel, and the limit is 16; convert it, or store the "
          "rows as float32 in a safetensors file",
          path(), image_->depth);
    }
    take(reader.whole());
    deep_ = image_->depth > 8;
    set_orientation(orientation_of(*image_, format == "PNG" ? exif_of_png(bytes()) : ""));
    if (!IsRGBCompatibleColorspace(image_->colorspace) &&
        TransformColorspace(image_.get(), RGBColorspace) == MagickFail) {
      reject("its colours do not convert to RGB");
    }
  }

  [[nodiscard]] bool is_deep() const override { return deep_; }

  [[nodiscard]] float brightest() const override {
    Quantum most = 0;
    const Box all{0, 0, static_cast<int>(image_->rows), static_cast<int>(image_->columns)};
    for_each_sample(all, [&](Quantum sample) { most = std::max(most, sample); });
    return static_cast<float>(most) / MaxRGB;
  }

 private:
  [[nodiscard]] DecodedPixels decode_stored(const Box& box, int /*reduction*/) override {
    const std::int64_t stride = std::int64_t{deep_ ? 12 : 3} * box.width;
    auto storage = std::make_unique_for_overwrite<std::uint8_t[]>(box.height * stride);
    if (deep_) {
      for_each_sample(box, [to = reinterpret_cast<float*>(storage.get())](Quantum sample) mutable {
        *to++ = static_cast<float>(sample) / MaxRGB;
      });
    } else {
      for_each_sample(box, [to = storage.get()](Quantum sample) mutable {
        constexpr Quantum kLevel = MaxRGB / 255;
        *to++ = static_cast<std::uint8_t>((std::uint64_t{sample} + kLevel / 2) / kLevel);
      });
    }
    const PixelView view{storage.get(), stride};
    return {std::move(storage), view};
  }

  /// Red, green and blue of each pixel, on white.
  template <typename Visit>
  void for_each_sample(const Box& box, Visit visit) const {
    for (int y = box.top; y < box.top + box.height; ++y) {
      const PixelPacket* row =
          AcquireImagePixels(image_.get(), box.left, y, box.width, 1, &image_->exception);
      if (row == nullptr) {
        throw std::bad_alloc();
      }
      for (const PixelPacket& pixel : std::span(row, box.width)) {
        const std::uint64_t clear = image_->matte != 0 ? pixel.opacity : 0;
        for (const Quantum sample : {pixel.red, pixel.green, pixel.blue}) {
          visit(static_cast<Quantum>(sample + (MaxRGB - sample) * clear / MaxRGB));
        }
      }
    }
  }

  OwnedImage image_{nullptr, DestroyImageList};
  bool deep_ = false;
};

}  // namespace

std::unique_ptr<ImageDecoder> open_with_magick(const std::string& path, std::string bytes,
                                               const std::string& format) {
  auto decoder = std::make_unique<MagickDecoder>(path, std::move(bytes));
  decoder->read(format);
  return decoder;
}

int exif_orientation(std::string_view jpeg) {
  const OwnedImage image = BlobReader(jpeg, "JPEG").header();
  return image ? orientation_of(*image) : 0;
}

}  // namespace millrace::data
