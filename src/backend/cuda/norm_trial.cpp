#include "backend/cuda/norm_trial.hpp"

#include <algorithm>

#include "backend/cuda/race.hpp"
#include "support/text.hpp"

namespace millrace::cuda {
namespace {

std::string name_of(const core::NormProblem& problem, DType dtype) {
  const core::NormShape& shape = problem.shape;
  const core::Window& window = problem.pool.window;
  return fmt::format("{} {} pass of a batch norm of {}x{}x{} in runs of {}{}{}{}", to_string(dtype),
                     problem.backward ? "backward" : "forward", shape.runs.rows, shape.positions,
                     shape.channels, shape.runs.length,
                     problem.shortcut   ? " with a shortcut"
                     : problem.residual ? " with a residual"
                                        : "",
                     problem.relu ? " and a ReLU" : "",
                     problem.pool.input.channels > 0
                         ? fmt::format(", pooled {}x{}", window.height, window.width)
                         : "");
}

/// A pass on tensors of its own. All that it writes lies in one block, to be compared at once.
class NormTrial {
 public:
  /// Throws OutOfMemory.
  NormTrial(CudaDevice& device, core::Stream& stream, const kernels::Queue& queue,
            const core::NormProblem& problem)
      : device_(device),
        stream_(stream),
        queue_(queue),
        problem_(problem),
        tensor_bytes_(core::round_up(problem.shape.runs.rows * problem.shape.positions *
                                         problem.shape.channels * size_of(queue.dtype),
                                     core::kAlignment)),
        vector_bytes_(core::round_up(
            problem.shape.pieces() * problem.shape.channels * size_of(DType::float32),
            core::kAlignment)),
        result_bytes_(2 * tensor_bytes_ + kVectors * vector_bytes_),
        tensors_(device.allocate(kInputs * tensor_bytes_)),
        vector_(device.allocate(vector_bytes_)),
        results_(device.allocate(2 * result_bytes_ + size_of(DType::int32))),
        answer_(device.allocate_pinned(size_of(DType::int32))) {}

  NormTrial(const NormTrial&) = delete;
  NormTrial& operator=(const NormTrial&) = delete;

  ~NormTrial() {
    // After a failure, work on the buffers may still be queued.
    const Context::Scope scope(device_.context(), std::nothrow);
    tolerate(cudaStreamSynchronize(queue_.stream));
  }

  /// Fills the inputs, and keeps this variant's results for `agrees`.
  void start(core::NormVariant variant) const {
    kernels::Queue floats = queue_;
    floats.dtype = DType::float32;
    device_.context().call("fill_noise", [&] {
      return kernels::fill_noise(queue_, kInputs * tensor_bytes_ / size_of(queue_.dtype),
                                 tensors_.get());
    });
    device_.context().call("fill_noise", [&] {
      return kernels::fill_noise(floats, vector_bytes_ / size_of(floats.dtype), vector_.get());
    });
    stream_.fill_zero(results_.get(), result_bytes_);
    run(variant, 0);
  }

  [[nodiscard]] bool agrees(core::NormVariant variant) const {
    std::byte* second = results_.get() + result_bytes_;
    auto* found = reinterpret_cast<std::int32_t*>(second + result_bytes_);
    stream_.fill_zero(second, result_bytes_ + size_of(DType::int32));
    run(variant, 1);
    device_.context().call("find_difference", [&] {
      return kernels::find_difference(queue_, result_bytes_ / 4, results_.get(), second, found);
    });
    stream_.download(answer_.get(), found, sizeof(*found));
    stream_.synchronize();
    return *reinterpret_cast<const std::int32_t*>(answer_.get()) == 0;
  }

  void run(core::NormVariant variant, int block) const {
    std::byte* results = results_.get() + block * result_bytes_;
    device_.context().call("a trial of batch norm", [&] {
      return problem_.backward ? kernels::run(queue_, backward(variant, results))
                               : kernels::run(queue_, forward(variant, results));
    });
  }

 private:
  static constexpr int kInputs = 4;
  static constexpr int kVectors = 8;

  [[nodiscard]] std::uint8_t* input(int index) const {
    return reinterpret_cast<std::uint8_t*>(tensors_.get() + index * tensor_bytes_);
  }
  [[nodiscard]] float* vector_in(std::byte* results, int index) const {
    return reinterpret_cast<float*>(results + 2 * tensor_bytes_ + index * vector_bytes_);
  }

  [[nodiscard]] core::BatchNormForward forward(core::NormVariant variant,
                                               std::byte* results) const {
    const auto* noise = reinterpret_cast<const float*>(vector_.get());
    const auto norm = [&](int index) {
      const auto vector = [&](int which) { return vector_in(results, 4 * index + which); };
      return core::Norm{0.1F,      1e-5F,     input(index), noise,    noise,
                        vector(0), vector(1), vector(2),    vector(3)};
    };
    auto* bytes = reinterpret_cast<std::uint8_t*>(results + tensor_bytes_);
    return {.shape = problem_.shape,
            .relu = problem_.relu,
            .norm = norm(0),
            .shortcut = problem_.shortcut ? norm(1) : core::Norm{},
            .residual = problem_.residual && !problem_.shortcut ? input(1) : nullptr,
            .pool = problem_.pool,
            .y = results,
            .mask = problem_.residual && problem_.relu ? bytes : nullptr,
            .winners = bytes,
            .variant = variant};
  }

  [[nodiscard]] core::BatchNormBackward backward(core::NormVariant variant,
                                                 std::byte* results) const {
    const auto* noise = reinterpret_cast<const float*>(vector_.get());
    const auto norm = [&](int index) {
      return core::NormGradient{input(index),
                                noise,
                                noise,
                                noise,
                                noise,
                                results + index * tensor_bytes_,
                                vector_in(results, 2 * index),
                                vector_in(results, 2 * index + 1)};
    };
    return {.shape = problem_.shape,
            .relu = problem_.relu,
            .dy = {input(2), problem_.residual ? input(3) : nullptr},
            .norm = norm(0),
            .shortcut = problem_.shortcut ? norm(1) : core::NormGradient{},
            .pool = problem_.pool,
            .mask = problem_.residual && problem_.relu ? input(1) : nullptr,
            .winners = input(1),
            .dresidual = problem_.residual && !problem_.shortcut ? norm(1).dx : nullptr,
            .variant = variant};
  }

  CudaDevice& device_;
  core::Stream& stream_;
  kernels::Queue queue_;
  core::NormProblem problem_;
  std::int64_t tensor_bytes_;
  std::int64_t vector_bytes_;
  std::int64_t result_bytes_;
  core::Memory tensors_;
  core::Memory vector_;   ///< Stands for every per-channel input.
  core::Memory results_;  ///< Two blocks, and the flag of a difference.
  core::Memory answer_;
};

}  // namespace

core::NormVariant choose_norm_variant(CudaDevice& device, core::Stream& stream,
                                      const kernels::Queue& queue, const core::NormProblem& problem,
                                      AutotuneCache& cache) {
  std::vector<core::NormVariant> variants = kernels::norm_variants(queue, problem);
  const core::NormVariant first = variants.front();
  if (variants.size() == 1) {
    return first;
  }
  const std::string name = name_of(problem, queue.dtype);
  const std::string key = fmt::format("{} with {} multiprocessors; {}", device.info().description,
                                      queue.multiprocessors, name);
  const std::optional<std::string> cached = cache.find(key);
  for (const core::NormVariant variant : variants) {
    if (cached == core::to_string(variant)) {
      return variant;
    }
  }
  std::optional<NormTrial> trial;
  try {
    trial.emplace(device, stream, queue, problem);
  } catch (const OutOfMemory&) {
    return first;  // The plan itself may still fit.
  }
  trial->start(first);
  std::vector<std::function<void()>> ways;
  std::erase_if(variants, [&](core::NormVariant variant) {
    if (variant != first && !trial->agrees(variant)) {
      device.warn(fmt::format("on {}, '{}' changes the bits of the {}, and is passed over",
                              device.info().name, core::to_string(variant), name));
      return true;
    }
    ways.emplace_back([&trial, variant] { trial->run(variant, 0); });
    return false;
  });
  const core::NormVariant winner = variants[race(device, stream, ways)];
  cache.store(key, core::to_string(winner));
  return winner;
}

}  // namespace millrace::cuda
