#include "bench/primitive.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/reference.hpp"
#include "check/selftest/runner.hpp"
#include "support/statistics.hpp"
#include "support/text.hpp"

namespace millrace::bench {
namespace {

void require_within(const std::string& buffer, double error, double tolerance) {
  if (!(error <= tolerance)) {
    support::fail<DeviceError>("the result is wrong: '{}' has an error of {:.2g}, above {:.2g}",
                               buffer, error, tolerance);
  }
}

std::optional<checks::ConvCase> as_convolution(const checks::Case& entry) {
  if (const auto* linear = std::get_if<checks::LinearCase>(&entry)) {
    const auto [rows, inputs, outputs] = linear->shape;
    return checks::ConvCase{{{rows, 1, 1, inputs}, outputs, {}}, linear->pass};
  }
  const auto* convolution = std::get_if<checks::ConvCase>(&entry);
  return convolution != nullptr ? std::optional(*convolution) : std::nullopt;
}

double norm_of(const checks::Values& values) {
  const double* const first = values.data();
  return std::sqrt(std::inner_product(first, first + values.size(), first, 0.0));
}

/// Adds up the channels of values[outer][channels][inner], each with a random sign of its own.
checks::Values mix_channels(const checks::Values& values, std::int64_t channels,
                            std::int64_t inner) {
  const checks::Values bits = checks::integers("signs", channels, 2);
  checks::Values mixed(values.size() / channels);
  const double* value = values.data();
  const double* const bit = bits.data();
  const double* const end = mixed.data() + mixed.size();
  for (double* sums = mixed.data(); sums != end; sums += inner) {
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      for (std::int64_t i = 0; i < inner; ++i) {
        sums[i] += (2 * bit[channel] - 1) * *value++;
      }
    }
  }
  return mixed;
}

/// The reference would take minutes over all channels. A product is linear, so a mix of the
/// result's channels must equal the product with the same mix of its second factor's. That covers
/// every element at the cost of one channel (Freivalds' check).
void check_product(checks::ConvCase entry, const checks::Call& call, const checks::Buffer& result) {
  core::ConvShape& shape = entry.shape;
  const double terms = product_flops(entry) / 2 / static_cast<double>(result.values.size());
  const std::int64_t filter = shape.weight_elements() / shape.out_channels;
  const std::int64_t channels = std::exchange(
      entry.pass == core::PassKind::input_gradient ? shape.input.channels : shape.out_channels, 1);
  const std::int64_t factor_inner = entry.pass == core::PassKind::forward ? filter : 1;
  const std::int64_t result_inner = entry.pass == core::PassKind::weight_gradient ? filter : 1;

  checks::Call narrow;
  narrow.buffers["first"] = call.buffers.at("first");
  narrow.buffers["second"].values = mix_channels(call.values("second"), channels, factor_inner);
  narrow.buffers["result"].values = mix_channels(call.values("result"), channels, result_inner);
  const checks::Values expected = test::reference(entry, narrow).at("result");
  checks::Values errors = mix_channels(result.values, channels, result_inner);
  std::transform(errors.begin(), errors.end(), expected.begin(), errors.begin(), std::minus());

  // The call's tolerance is for short sums, and leaves out the rounding of a bfloat16 result.
  const double tolerance =
      call.tolerance + std::sqrt(terms) * 0x1p-24 + (result.dtype == DType::bfloat16 ? 0x1p-8 : 0);
  // Mixing keeps the norm of the errors on average. A few mixed values can exceed it by chance.
  const double chance = 1 + 2 / std::sqrt(static_cast<double>(errors.size()));
  require_within("result", norm_of(errors) / norm_of(result.values), tolerance * chance);
}

}  // namespace

void check_outputs(const checks::Case& entry, const checks::Call& call,
                   const checks::Buffers& outputs) {
  if (const std::optional<checks::ConvCase> product = as_convolution(entry);
      product && product->shape.groups == 1) {
    check_product(*product, call, outputs.at("result"));
    return;
  }
  for (const auto& [name, expected] : test::reference(entry, call)) {
    require_within(name, checks::error_beyond_rounding(outputs.at(name), expected), call.tolerance);
  }
}

Measurement time_primitive(Target& target, const checks::Case& entry, checks::Call& call,
                           std::int64_t workspace_bytes) {
  checks::Runner runner(target.device(), target.precision(), workspace_bytes);
  const checks::Buffers outputs = runner.run(call);
  check_outputs(entry, call, outputs);
  const auto sample = [&] {
    const auto launch = [&] { runner.repeat(call); };
    const std::unique_ptr<core::Graph> graph =
        target.device().traits().graphs ? runner.stream().capture(launch) : nullptr;
    return target.time(runner.stream(), [&] { graph ? runner.stream().launch(*graph) : launch(); });
  };
  Measurement measured{sample()};
  std::visit(
      [&](auto varied) {
        if constexpr (requires { varied.extras; }) {
          using enum core::NormVariant;
          for (const core::NormVariant variant : {two_launches, one_launch, by_spans}) {
            if (target.device().info().gpu < 0) {
              return;
            }
            varied.extras.variant = variant;
            call.launch = checks::launch_of(varied);
            if (!checks::same_bits(runner.run(call), outputs)) {
              support::fail<DeviceError>("the result is wrong: '{}' changes bits",
                                         core::to_string(variant));
            }
            const std::vector<double> seconds = sample();
            measured.more[fmt::format("{} us", core::to_string(variant))] =
                1e6 * support::median(seconds);
            if (support::median(seconds) < support::median(measured.seconds)) {
              measured.seconds = seconds;  // A trainer would choose it.
            }
          }
        }
      },
      entry);
  return measured;
}

double product_flops(const checks::Case& entry) {
  const core::ConvShape shape = as_convolution(entry).value().shape;
  return 2 * static_cast<double>(shape.output().pixels()) *
         static_cast<double>(shape.weight_elements());
}

}  // namespace millrace::bench
