#include <algorithm>
#include <cstring>
#include <vector>

#include "data/formats.hpp"
#include "data/safetensors_header.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace::data {
namespace {

constexpr std::int64_t kMaxClasses = 1 << 24;

StoredTensor find_stored(const support::InputFile& file, const SafetensorsHeader& header,
                         const char* name) {
  std::vector<std::string> names;
  for (const StoredTensor& tensor : header.tensors) {
    if (tensor.name == name && !tensor.foreign_type.empty()) {
      support::fail<DataError>("'{}' stores '{}' as {}; store float32 images and int64 labels",
                               file.path(), name, tensor.foreign_type);
    }
    if (tensor.name == name) {
      return tensor;
    }
    names.push_back(tensor.name);
  }
  support::fail<DataError>(
      "'{}' has no tensor '{}', only [{}]; a data set holds 'images' and 'labels'", file.path(),
      name, support::join(names, 4));
}

/// Keeps the labels in memory and reads each image from the file when it is wanted.
class SafetensorsDataset final : public Dataset {
 public:
  explicit SafetensorsDataset(const std::string& path) : file_(path) {
    const SafetensorsHeader header = read_header(file_);
    images_ = find_stored(file_, header, "images");
    if (images_.dtype != DType::float32 || images_.shape.size() != 4 || images_.bytes() == 0) {
      support::fail<DataError>(
          "'images' in '{}' is {} {}; store float32 [rows, channels, height, width], no size 0",
          path, to_string(images_.dtype), to_string(images_.shape));
    }
    load_labels(find_stored(file_, header, "labels"));
  }

  [[nodiscard]] std::int64_t rows() const override { return images_.shape[0]; }
  [[nodiscard]] std::vector<Field> fields() const override {
    const Shape& stored = images_.shape;
    return {{"images", DType::float32, {stored[2], stored[3], stored[1]}},
            {"labels", DType::int64, {}}};
  }
  [[nodiscard]] std::int64_t classes() const override { return classes_; }
  [[nodiscard]] std::optional<std::int64_t> label(std::int64_t row) const override {
    return labels_[row];
  }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    const std::span<std::byte> image = destinations[0];
    std::vector<float> planes(image.size() / sizeof(float));
    file_.read(images_.offset + request.row * std::ssize(image),
               std::as_writable_bytes(std::span(planes)));
    const std::int64_t channels = images_.shape[1];
    const std::int64_t pixels = std::ssize(planes) / channels;
    for (std::int64_t pixel = 0; pixel < pixels; ++pixel) {
      for (std::int64_t channel = 0; channel < channels; ++channel) {
        std::memcpy(&image[(pixel * channels + channel) * sizeof(float)],
                    &planes[channel * pixels + pixel], sizeof(float));
      }
    }
    std::memcpy(destinations[1].data(), &labels_[request.row], sizeof(std::int64_t));
  }

 private:
  void load_labels(const StoredTensor& stored) {
    if (stored.dtype != DType::int64 || stored.shape != Shape{images_.shape[0]}) {
      support::fail<DataError>("'labels' in '{}' is {} {}; store int64 [{}], one for each image",
                               file_.path(), to_string(stored.dtype), to_string(stored.shape),
                               images_.shape[0]);
    }
    labels_.resize(stored.shape[0]);
    file_.read(stored.offset, std::as_writable_bytes(std::span(labels_)));
    for (std::size_t row = 0; row < labels_.size(); ++row) {
      if (labels_[row] < 0 || labels_[row] >= kMaxClasses) {
        support::fail<DataError>(
            "the label {} in row {} of '{}' is out of range; number the classes from 0 to at most "
            "{}",
            labels_[row], row, file_.path(), kMaxClasses - 1);
      }
      classes_ = std::max(classes_, labels_[row] + 1);
    }
  }

  support::InputFile file_;
  StoredTensor images_;
  std::vector<std::int64_t> labels_;
  std::int64_t classes_ = 0;
};

}  // namespace

Splits open_safetensors_dataset(const std::string& path) {
  return {.train = std::make_shared<SafetensorsDataset>(path)};
}

}  // namespace millrace::data
