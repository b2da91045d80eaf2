#include "bench/target.hpp"

#include "bench/copies.hpp"
#include "bench/families.hpp"
#include "bench/primitive.hpp"
#include "support/text.hpp"

namespace millrace::bench {
namespace {

Precision choose_precision(const DeviceInfo& device, const std::string& name) {
  for (const Precision precision : device.precisions) {
    if (to_string(precision) == (name.empty() ? "bf16" : name)) {
      return precision;
    }
  }
  if (!name.empty()) {
    support::fail("{} has no precision '{}'; `millrace devices` lists them", device.name, name);
  }
  return Precision::fp32;
}

Measurement as_ceiling(Measurement measured) {
  measured.ceiling = measured.rate();
  return measured;
}

}  // namespace

Target::Target(core::Device& device, Registry& registry)
    : device_(device),
      registry_(registry),
      precision_(choose_precision(device.info(), registry.settings().precision)) {}

int Target::image_size() const {
  const int asked = registry_.settings().image_size;
  return asked > 0 && !tiny() ? asked : static_cast<int>(choose(32, 128, 224));
}

std::int64_t Target::choose(std::int64_t tiny_size, std::int64_t cpu, std::int64_t gpu) const {
  if (tiny()) {
    return tiny_size;
  }
  return device_.info().gpu < 0 ? cpu : gpu;
}

core::ImageShape Target::activation(std::int64_t side, std::int64_t channels) const {
  const std::int64_t scaled = (side * image_size() + 223) / 224;
  return {rows(), scaled, scaled, tiny() ? core::round_up(channels / 32, 8) : channels};
}

nn::ImageLayout Target::image_layout() const {
  const Conv2dOptions options{.channels = 64, .kernel = 7, .stride = 2, .padding = 3};
  return nn::layout_for({image_size(), image_size(), 3}, precision_, &options);
}

core::ConvShape Target::stem() const {
  const auto [channels, folding] = image_layout();
  const std::int64_t filters = activation(1, 64).channels;
  return folding.height > 0
             ? core::ConvShape{folding.folded(rows()), filters, {4, 4}}
             : core::ConvShape{
                   {rows(), image_size(), image_size(), channels}, filters, {7, 7, 2, 2, 3, 3}};
}

void Target::add(const std::string& family, const std::string& name,
                 std::function<Measurement()> body) {
  registry_.add(
      fmt::format("{}/{}/{}/{}", device_.info().name, family, to_string(precision_), name),
      std::move(body));
}

std::vector<double> Target::time(core::Stream& stream, const std::function<void()>& enqueue,
                                 Start start) {
  const std::unique_ptr<core::Event> begin = device_.create_event(core::EventKind::timing);
  const std::unique_ptr<core::Event> end = device_.create_event(core::EventKind::timing);
  return registry_.sample([&] {
    if (start == Start::cold) {
      evict(stream);
    }
    stream.record(*begin);
    enqueue();
    stream.record(*end);
    end->synchronize();
    return end->seconds_since(*begin);
  });
}

void Target::evict(core::Stream& stream) {
  const std::int64_t half = choose(4 << 10, 64 << 20, 256 << 20);
  if (!eviction_) {
    eviction_ = device_.allocate(2 * half);
    stream.fill_zero(eviction_.get(), 2 * half);
  }
  stream.copy(device_, eviction_.get() + half, device_, eviction_.get(), half);
}

const Measurement& Target::large_copy() {
  if (!large_copy_) {
    Measurement copy =
        measure_copy(*this, {&device_, &device_}, choose(64 << 10, 256 << 20, 512 << 20));
    copy.amount *= 2;  // Read and written, as a kernel's bytes are counted.
    large_copy_ = as_ceiling(copy);
  }
  return *large_copy_;
}

const Measurement& Target::large_gemm() {
  if (!large_gemm_) {
    const std::int64_t side = choose(32, 2048, 4096);
    const checks::Case entry = checks::LinearCase{{side, side, side}};
    checks::Call call = checks::make_call(entry, precision_);
    large_gemm_ =
        as_ceiling({time_primitive(*this, entry, call).seconds, Unit::flops, product_flops(entry)});
  }
  return *large_gemm_;
}

std::string shape_text(const core::ImageShape& shape) {
  return fmt::format("{}x{}x{}x{}", shape.rows, shape.height, shape.width, shape.channels);
}

void add_ceilings(Target& target) {
  target.add("ceiling", "copy", [&target] { return target.large_copy(); });
  target.add("ceiling", "gemm", [&target] { return target.large_gemm(); });
}

}  // namespace millrace::bench
