// An engine is checked on separable operands, in which each element is a product of one factor for
// each axis. A convolution of such tensors is separable too, and each of its factors is a small sum
// over one axis. So the host knows every element of the right result without convolving anything.

#include "backend/cuda/engine_trial.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "backend/cuda/race.hpp"
#include "backend/cuda/stream.hpp"
#include "core/random.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

/// A share of the result's largest element. Rounding it to bfloat16 takes an eighth of this.
constexpr float kTrialTolerance = 1.0F / 32;
/// Random factors can cancel and leave nothing to check, so the best of these many draws is used.
constexpr std::uint64_t kFactorDraws = 8;

/// One of a convolution's six axes. Arrays hold an entry for the input, the weights and the
/// output.
struct Axis {
  std::array<std::int64_t, 3> sizes;  ///< 1 for a tensor that lacks the axis.
  /// The indices that meet in a product.
  std::vector<std::array<std::int64_t, 3>> terms;
};

using Factors = std::array<std::vector<float>, 3>;

constexpr std::size_t kNoTensor = 3;

/// An axis that the tensors share, except that tensor `lacking` does not have it.
Axis shared_axis(std::int64_t size, std::size_t lacking) {
  Axis axis{{size, size, size}};
  for (std::int64_t i = 0; i < size; ++i) {
    axis.terms.push_back({i, i, i});
    if (lacking != kNoTensor) {
      axis.sizes[lacking] = 1;
      axis.terms.back()[lacking] = 0;
    }
  }
  return axis;
}

Axis window_axis(std::int64_t input, int window, std::int64_t output, int stride, int padding,
                 int dilation) {
  Axis axis{{input, window, output}};
  for (std::int64_t position = 0; position < output; ++position) {
    for (std::int64_t tap = 0; tap < window; ++tap) {
      if (const std::int64_t at = position * stride + tap * dilation - padding;
          at >= 0 && at < input) {
        axis.terms.push_back({at, tap, position});
      }
    }
  }
  return axis;
}

float largest_magnitude(const std::vector<float>& values) {
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  return std::max(-*least, *most);
}

/// The operands' factors are 1 or 2 with either sign, so their products are exact in any precision.
Factors draw_factors(const Axis& axis, std::size_t result, std::uint64_t seed) {
  const std::size_t first = (result + 1) % 3;
  const std::size_t second = (result + 2) % 3;
  Factors best;
  for (std::uint64_t draw = 0, counter = 0; draw < kFactorDraws; ++draw) {
    Factors factors;
    for (const std::size_t operand : {first, second}) {
      for (std::int64_t i = 0; i < axis.sizes[operand]; ++i) {
        constexpr std::array kValues{-2.0F, -1.0F, 1.0F, 2.0F};
        factors[operand].push_back(
            axis.sizes[operand] == 1 ? 1 : kValues[core::random_bits(seed, counter++) % 4]);
      }
    }
    factors[result].resize(axis.sizes[result]);
    for (const auto& term : axis.terms) {
      factors[result][term[result]] += factors[first][term[first]] * factors[second][term[second]];
    }
    if (draw == 0 || largest_magnitude(factors[result]) > largest_magnitude(best[result])) {
      best = std::move(factors);
    }
  }
  return best;
}

/// The factors of an axis that runs through `inner` once for each entry of `outer`.
std::vector<float> nested(const std::vector<float>& outer, const std::vector<float>& inner) {
  std::vector<float> all;
  for (const float first : outer) {
    for (const float second : inner) {
      all.push_back(first * second);
    }
  }
  return all;
}

std::size_t result_of(core::PassKind pass) {
  return pass == core::PassKind::forward ? 2 : pass == core::PassKind::weight_gradient ? 1 : 0;
}

}  // namespace

EngineTrial::EngineTrial(CudaDevice& device, const ConvProblem& problem, const TrialSite& site)
    : device_(device),
      site_(site),
      queue_{handle_of(*site.stream), core::activation_dtype(problem.precision),
             device.gpu().multiprocessors},
      result_(result_of(problem.pass)),
      epilogue_(problem.epilogue) {
  const core::ImageShape& x = problem.shape.input;
  const core::ImageShape y = problem.shape.output();
  const core::Window& window = problem.shape.window;
  const std::int64_t groups = problem.shape.groups;
  const std::array axes{shared_axis(x.rows, 1),
                        window_axis(x.height, window.height, y.height, window.stride_height,
                                    window.pad_height, window.dilation_height),
                        window_axis(x.width, window.width, y.width, window.stride_width,
                                    window.pad_width, window.dilation_width),
                        shared_axis(x.channels / groups, 2),
                        shared_axis(y.channels / groups, 0),
                        shared_axis(groups, kNoTensor)};
  // Each tensor's four axes from the outermost, and then the one that it lacks.
  constexpr std::size_t kAxesOf[3][5] = {{0, 1, 2, 3, 4}, {4, 1, 2, 3, 0}, {0, 1, 2, 4, 3}};

  std::vector<Factors> factors;
  tolerance_ = kTrialTolerance;
  for (const Axis& axis : axes) {
    factors.push_back(draw_factors(axis, result_, factors.size()));
    tolerance_ *= largest_magnitude(factors.back()[result_]);
  }
  // In memory the groups are one axis with the input's channels, or else with the output's.
  for (std::size_t tensor = 0; tensor < 3; ++tensor) {
    std::vector<float>& channels = factors[tensor == 0 ? 3 : 4][tensor];
    channels = nested(factors[5][tensor], channels);
    for (std::size_t axis = 0; axis < 4; ++axis) {
      factor_bytes_ += std::ssize(factors[kAxesOf[tensor][axis]][tensor]) * size_of(DType::float32);
    }
  }
  factors_ = device.allocate(factor_bytes_ + size_of(DType::int32));
  pinned_ = device.allocate_pinned(factor_bytes_ + size_of(DType::int32));
  std::memset(pinned_.get(), 0, factor_bytes_);
  std::size_t used = 0;
  for (std::size_t tensor = 0; tensor < 3; ++tensor) {
    kernels::Separable& values = values_[tensor];
    for (std::size_t axis = 0; axis < 4; ++axis) {
      const std::vector<float>& own = factors[kAxesOf[tensor][axis]][tensor];
      std::copy(own.begin(), own.end(), reinterpret_cast<float*>(pinned_.get()) + used);
      values.factors[axis] = reinterpret_cast<const float*>(factors_.get()) + used;
      values.sizes[axis] = static_cast<unsigned>(own.size());
      used += own.size();
    }
    values.scale = factors[kAxesOf[tensor][4]][tensor].front();
    tensors_[tensor] = device.allocate(values.elements() * size_of(queue_.dtype));
  }
  site_.stream->upload(factors_.get(), pinned_.get(), factor_bytes_);
  if (epilogue_.bias) {
    bias_ = device.allocate(y.channels * size_of(queue_.dtype));
  }
  if (epilogue_.residual) {
    residual_ = device.allocate(y.elements() * size_of(queue_.dtype));
  }
}

EngineTrial::~EngineTrial() {
  // After a failure, work on the buffers may still be queued.
  const Context::Scope scope(device_.context(), std::nothrow);
  tolerate(cudaStreamSynchronize(queue_.stream));
}

cudnnStatus_t EngineTrial::try_to_execute(const Engine& engine) const {
  const Context::Scope scope(device_.context());
  return execute_conv(site_.handle, device_.gpu().ordinal, engine.plan,
                      {tensors_[0].get(), tensors_[1].get(), tensors_[2].get(), site_.workspace,
                       bias_.get(), residual_.get()});
}

void EngineTrial::execute(const Engine& engine) const {
  cuda::check(try_to_execute(engine), device_.gpu().ordinal, "cudnnBackendExecute");
}

bool EngineTrial::is_declined(const Engine& engine) const {
  return is_refusal(try_to_execute(engine));
}

void EngineTrial::check(const Engine& engine) {
  const Context& context = device_.context();
  const auto fill = [&](const kernels::Separable& values, const core::Memory& tensor) {
    context.call("fill_separable",
                 [&] { return kernels::fill_separable(queue_, values, tensor.get()); });
  };
  for (std::size_t tensor = 0; tensor < 3; ++tensor) {
    kernels::Separable values = values_[tensor];
    if (tensor == result_) {
      values.scale = std::numeric_limits<float>::quiet_NaN();  // Shows what is left unwritten.
    }
    fill(values, tensors_[tensor]);
  }
  // The residual is minus twice the convolution, and the bias a quarter of its largest element.
  kernels::Separable expected = values_[result_];
  if (epilogue_.residual) {
    kernels::Separable residual = expected;
    residual.scale *= -2;
    fill(residual, residual_);
    expected.scale *= -1;
  }
  if (epilogue_.bias) {
    expected.shift = tolerance_ / kTrialTolerance / 4;
    kernels::Separable bias = expected;
    bias.sizes[0] = bias.sizes[1] = bias.sizes[2] = 1;
    bias.scale = 0;
    fill(bias, bias_);
  }
  expected.relu = epilogue_.relu;
  execute(engine);
  auto* const found = reinterpret_cast<std::int32_t*>(factors_.get() + factor_bytes_);
  auto* const answer = reinterpret_cast<std::int32_t*>(pinned_.get() + factor_bytes_);
  site_.stream->fill_zero(found, sizeof(*found));
  context.call("find_mismatch", [&] {
    return kernels::find_mismatch(queue_, expected, tensors_[result_].get(), tolerance_, found);
  });
  site_.stream->download(answer, found, sizeof(*found));
  site_.stream->synchronize();
  if (*answer != 0) {
    support::fail<DeviceError>("{}: cuDNN's {} gives a wrong result; try another version of cuDNN",
                               device_.info().name, engine.name());
  }
}

const Engine& EngineTrial::fastest(const std::vector<Engine>& engines) {
  // On zeros a GPU draws less power, and so runs at a higher clock than it does in training.
  for (std::size_t tensor = 0; tensor < 3; ++tensor) {
    device_.context().call("fill_noise", [&] {
      return kernels::fill_noise(queue_, values_[tensor].elements(), tensors_[tensor].get());
    });
  }
  std::vector<std::function<void()>> ways;
  ways.reserve(engines.size());
  for (const Engine& engine : engines) {
    ways.emplace_back([this, &engine] { execute(engine); });
  }
  return engines[race(device_, *site_.stream, ways)];
}

}  // namespace millrace::cuda
