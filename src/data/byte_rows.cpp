#include "data/byte_rows.hpp"

#include <cmath>
#include <cstring>

namespace millrace::data {
namespace {

class ByteDataset final : public Dataset {
 public:
  ByteDataset(ByteRows rows, const ByteSplits& splits, InputOptions input)
      : rows_(std::move(rows)),
        classes_(splits.classes),
        class_names_(splits.class_names),
        labels_(splits.labels),
        input_(std::move(input)) {}

  [[nodiscard]] std::int64_t rows() const override { return rows_.labels.shape()[0]; }
  [[nodiscard]] std::vector<Field> fields() const override {
    return {{"images", DType::uint8, rows_.image_shape()}, {"labels", DType::int64, {}}};
  }
  [[nodiscard]] std::int64_t classes() const override { return classes_; }
  [[nodiscard]] std::vector<std::string> class_names() const override { return class_names_; }
  [[nodiscard]] InputOptions input_options() const override { return input_; }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    const std::span<std::byte> image = destinations[0];
    std::memcpy(image.data(), rows_.images.bytes().data() + request.row * image.size(),
                image.size());
    const std::int64_t own = label(request.row).value();
    std::memcpy(destinations[1].data(), &own, sizeof(own));
  }

  [[nodiscard]] std::optional<std::int64_t> label(std::int64_t row) const override {
    const std::int64_t stored = rows_.labels.values<std::uint8_t>()[row];
    return labels_.empty() ? stored : labels_[stored];
  }

 private:
  ByteRows rows_;
  std::int64_t classes_;
  std::vector<std::string> class_names_;
  std::vector<std::int64_t> labels_;
  InputOptions input_;
};

/// The mean and deviation of each of `channels` interleaved channels, on the scale from 0 to 1.
InputOptions measure_pixels(std::span<const std::uint8_t> pixels, std::size_t channels) {
  InputOptions input{.dtype = DType::uint8};
  const double count = static_cast<double>(pixels.size()) / static_cast<double>(channels);
  for (std::size_t channel = 0; channel < channels; ++channel) {
    std::uint64_t sum = 0;
    std::uint64_t squares = 0;
    for (std::size_t at = channel; at < pixels.size(); at += channels) {
      const std::uint64_t pixel = pixels[at];
      sum += pixel;
      squares += pixel * pixel;
    }
    const double mean = static_cast<double>(sum) / count;
    const double variance = static_cast<double>(squares) / count - mean * mean;
    input.mean.push_back(static_cast<float>(mean / 255));
    input.deviation.push_back(static_cast<float>(variance > 0 ? std::sqrt(variance) / 255 : 1));
  }
  return input;
}

}  // namespace

Splits serve_from_memory(ByteSplits splits) {
  const InputOptions input =
      measure_pixels(splits.train.images.values<std::uint8_t>(),
                     splits.moments_by_channel ? splits.train.image_shape()[2] : 1);
  Splits served{.train = std::make_shared<ByteDataset>(std::move(splits.train), splits, input)};
  if (splits.test) {
    served.test = std::make_shared<ByteDataset>(std::move(*splits.test), splits, input);
  }
  return served;
}

}  // namespace millrace::data
