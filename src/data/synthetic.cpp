#include <cstring>

#include <millrace/data.hpp>

#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

class SyntheticDataset final : public Dataset {
 public:
  explicit SyntheticDataset(const SyntheticOptions& options) : options_(options) {}

  [[nodiscard]] std::int64_t rows() const override { return options_.rows; }
  [[nodiscard]] std::vector<Field> fields() const override {
    const Size2d size = options_.image_size;
    return {{"images", DType::uint8, {size.height, size.width, options_.channels}},
            {"labels", DType::int64, options_.label_shape}};
  }
  [[nodiscard]] std::int64_t classes() const override { return options_.classes; }

  /// The moments of a sum of two numbers that are uniform on 0 to 127.
  [[nodiscard]] InputOptions input_options() const override {
    return {DType::uint8, {127.0F / 255}, {52.25F / 255}};
  }

  void read(const RowRequest& request,
            std::span<const std::span<std::byte>> destinations) const override {
    const std::uint64_t label = draw(Use::label, request.row) % options_.classes;
    for (std::size_t at = 0; at < destinations[1].size(); at += sizeof(label)) {
      std::memcpy(destinations[1].data() + at, &label, sizeof(label));
    }

    const std::uint64_t pattern = draw(Use::pattern, label);
    const std::uint64_t noise = draw(Use::noise, request.row);
    const auto eight_pixels = [&](std::size_t at) {
      constexpr std::uint64_t kSevenBitsEach = 0x7F7F7F7F7F7F7F7F;  // So that no byte carries.
      return (core::random_bits(pattern, at) & kSevenBitsEach) +
             (core::random_bits(noise, at) & kSevenBitsEach);
    };
    const std::span<std::byte> image = destinations[0];
    const std::size_t whole = image.size() / 8 * 8;
    for (std::size_t at = 0; at < whole; at += 8) {
      const std::uint64_t pixels = eight_pixels(at);
      std::memcpy(image.data() + at, &pixels, 8);
    }
    const std::uint64_t rest = eight_pixels(whole);
    std::memcpy(image.data() + whole, &rest, image.size() - whole);
  }

 private:
  enum class Use : std::uint8_t { label, pattern, noise };

  [[nodiscard]] std::uint64_t draw(Use use, std::uint64_t index) const {
    return core::random_bits(core::random_bits(options_.seed, static_cast<std::uint64_t>(use)),
                             index);
  }

  SyntheticOptions options_;
};

}  // namespace

std::shared_ptr<const Dataset> synthetic_dataset(const SyntheticOptions& options) {
  const Size2d size = options.image_size;
  if (options.rows < 1 || options.classes < 1 || options.channels < 1 || size.height < 1 ||
      size.width < 1) {
    support::fail("synthetic data cannot have {} rows of {} in {} classes; make each 1 or more",
                  options.rows, to_string(Shape{size.height, size.width, options.channels}),
                  options.classes);
  }
  return std::make_shared<SyntheticDataset>(options);
}

}  // namespace millrace
