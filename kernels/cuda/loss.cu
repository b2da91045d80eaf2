// The losses, their gradients and the count of correct answers.
//
// `lanes` neighbouring threads, a warp at most, share the outputs of one position. blockIdx.y picks
// the row and blockIdx.x a slab of its positions. The mapping ignores the number of rows, so a
// row's score does not depend on its micro-batch.

#include <climits>
#include <cmath>

#include "kernels/cuda/elementwise.cuh"

namespace millrace::cuda::kernels {
namespace {

constexpr int kMaxLossSlabs = 32;
constexpr std::int64_t kMaxLossRows = 4096;

struct Score {
  float loss;
  int correct;

  __device__ __forceinline__ void merge(const Score& other) {
    loss += other.loss;
    correct += other.correct;
  }

  __device__ __forceinline__ Score shuffled(int mask) const {
    return {__shfl_xor_sync(kWholeWarp, loss, mask), __shfl_xor_sync(kWholeWarp, correct, mask)};
  }
};

static_assert(kMaxLossSlabs * kMaxLossRows * sizeof(Score) <= kScratchBytes);

/// The first largest output.
struct Largest {
  float value;
  int index;

  __device__ __forceinline__ void merge(const Largest& other) {
    if (other.value > value || (other.value == value && other.index < index)) {
      *this = other;
    }
  }

  __device__ __forceinline__ Largest shuffled(int mask) const {
    return {__shfl_xor_sync(kWholeWarp, value, mask), __shfl_xor_sync(kWholeWarp, index, mask)};
  }
};

/// One thread's share of one position's outputs.
template <typename Scalar>
struct Outputs {
  const void* prediction;
  void* gradient;
  std::int64_t start;
  int count;  ///< 0 past the last position, where a thread only takes part in the shuffles.
  int lane;
  int lanes;
  int label;  ///< -1 if there is none, or if it is ignored.

  template <typename Use>
  __device__ __forceinline__ void for_each(Use use) const {
    batched<8>(
        lane, count, lanes, [&](int output) { return Scalar::load(prediction, start + output); },
        [&](int output, const Scalar& value) { use(output, value[0]); });
  }

  __device__ __forceinline__ void store_gradient(int output, float value) const {
    if (gradient != nullptr) {
      Scalar::generate([&](int /*only*/) { return value; }).store(gradient, start + output);
    }
  }

  [[nodiscard]] __device__ __forceinline__ int correct(const Largest& largest) const {
    return lane == 0 && largest.index == label ? 1 : 0;
  }
};

/// Reads the prediction three times, the last two from the cache, and writes the gradient once.
struct CrossEntropy {
  template <typename Scalar>
  static __device__ Score score(const Outputs<Scalar>& outputs, const core::LossOperands& args,
                                float gradient_scale) {
    Largest largest{-INFINITY, INT_MAX};
    outputs.for_each([&](int output, float value) { largest.merge({value, output}); });
    largest = merge_lanes(largest, 1, outputs.lanes);
    Sum<float> total{};
    outputs.for_each([&](int /*output*/, float x) { total.value += expf(x - largest.value); });
    total = merge_lanes(total, 1, outputs.lanes);
    const bool counts = outputs.label >= 0;
    const float log_total = logf(total.value);
    const float even = args.smoothing / static_cast<float>(args.outputs);
    float loss = 0.0F;
    outputs.for_each([&](int output, float value) {
      const float one_hot = output == outputs.label ? 1.0F : 0.0F;
      const float moved = even - one_hot * args.smoothing;  // What smoothing adds to the target.
      if (one_hot + moved > 0.0F) {                         // Otherwise the logit may be -infinity.
        loss += (one_hot + moved) * (log_total - (value - largest.value));
      }
      const float error = expf(value - largest.value) / total.value - one_hot - moved;
      outputs.store_gradient(output, counts ? error * gradient_scale : 0.0F);
    });
    return {counts ? loss : 0.0F, outputs.correct(largest)};
  }
};

/// Reads the prediction and the targets once, and writes the gradient once.
struct SquaredError {
  template <typename Scalar>
  static __device__ Score score(const Outputs<Scalar>& outputs, const core::LossOperands& args,
                                float gradient_scale) {
    const float* targets = args.targets;
    Largest largest{-INFINITY, INT_MAX};
    float loss = 0.0F;
    outputs.for_each([&](int output, float value) {
      const float one_hot = output == outputs.label ? 1.0F : 0.0F;
      const float error =
          value - (targets != nullptr ? load_global(targets + outputs.start + output) : one_hot);
      loss = fmaf(error, error, loss);
      outputs.store_gradient(output, 2.0F * error * gradient_scale);
      largest.merge({value, output});
    });
    return {loss, outputs.correct(merge_lanes(largest, 1, outputs.lanes))};
  }
};

__device__ void store_score(RowScore* score, const Score& total, float terms) {
  store_global(score, RowScore{total.loss / terms, total.correct});
}

/// `terms` is the number of values that a row's loss is the mean of. With several slabs, each
/// block's sum goes to partials[row][slab]. Unless told that two blocks on a multiprocessor are
/// enough, ptxas spills a register on sm_80 to fit more.
template <typename Scalar, typename Criterion>
__global__ void __launch_bounds__(kBlockThreads, 2)
    loss_kernel(core::LossOperands args, std::int64_t first_row, unsigned lanes, float terms,
                Score* partials) {
  const std::int64_t row = first_row + blockIdx.y;
  const unsigned round = blockDim.x / lanes;
  const bool ignores = args.row_scales != nullptr;
  const float scale = ignores ? load_global(args.row_scales + row) : 1.0F;
  Score total{};
  for (std::int64_t base = blockIdx.x * round; base < args.positions; base += gridDim.x * round) {
    const std::int64_t position = base + threadIdx.x / lanes;
    const std::int64_t index = row * args.positions + position;
    const bool real = position < args.positions;
    const bool labelled = real && args.labels != nullptr;
    const std::int64_t label = labelled ? load_global(args.labels + index) : -1;
    const bool ignored = ignores && label == args.ignored_label;
    // The host has checked the labels, unless they were given in a GPU's memory.
    total.loss += labelled && !ignored && (label < 0 || label >= args.outputs) ? NAN : 0.0F;
    const Outputs<Scalar> outputs{args.prediction,
                                  args.gradient,
                                  index * args.outputs,
                                  real ? static_cast<int>(args.outputs) : 0,
                                  static_cast<int>(threadIdx.x % lanes),
                                  static_cast<int>(lanes),
                                  ignored ? -1 : static_cast<int>(label)};
    total.merge(Criterion::score(outputs, args, args.weight / terms * scale));
  }
  total = merge_block(total);
  total.loss *= scale;
  if (threadIdx.x == 0 && gridDim.x == 1) {
    store_score(args.scores + row, total, terms);
  } else if (threadIdx.x == 0) {
    store_global(partials + blockIdx.y * gridDim.x + blockIdx.x, total);
  }
}

/// A warp adds the partials of one row.
__global__ void __launch_bounds__(kMaxLossSlabs)
    finish_loss_kernel(unsigned slabs, const Score* partials, float terms, RowScore* scores) {
  const Score own =
      threadIdx.x < slabs ? load_global(partials + blockIdx.x * slabs + threadIdx.x) : Score{};
  const Score total = merge_lanes(own, 1, kMaxLossSlabs);
  if (threadIdx.x == 0) {
    store_score(scores + blockIdx.x, total, terms);
  }
}

template <typename Criterion>
cudaError_t launch_loss(const Queue& queue, const core::LossOperands& args, float terms) {
  if (args.outputs > INT_MAX / 2) {
    return cudaErrorInvalidValue;
  }
  const auto lanes = static_cast<unsigned>(power_of_two_for(divide_up(args.outputs, 4), 32));
  const auto threads = static_cast<unsigned>(
      std::max(kWarpThreads, power_of_two_for(args.positions * lanes, kBlockThreads)));
  const unsigned slabs = share_out(divide_up(args.positions, threads / lanes), 1, kMaxLossSlabs);
  auto* partials = reinterpret_cast<Score*>(queue.scratch);
  cudaError_t status = cudaSuccess;
  for (std::int64_t first = 0; first < args.rows && status == cudaSuccess; first += kMaxLossRows) {
    const auto rows = static_cast<unsigned>(std::min(kMaxLossRows, args.rows - first));
    status = with_wide_pack(queue, [&]<typename P>(P) {
      return launch(loss_kernel<ScalarOf<P>, Criterion>, dim3(slabs, rows), threads, queue.stream,
                    args, first, lanes, terms, partials);
    });
    if (status == cudaSuccess && slabs > 1) {
      status = launch(finish_loss_kernel, rows, kMaxLossSlabs, queue.stream, slabs,
                      static_cast<const Score*>(partials), terms, args.scores + first);
    }
  }
  return status;
}

}  // namespace

cudaError_t run(const Queue& queue, const core::CrossEntropy& args) {
  return launch_loss<CrossEntropy>(queue, args, static_cast<float>(args.positions));
}

cudaError_t run(const Queue& queue, const core::MeanSquaredError& args) {
  core::LossOperands pass = args;
  if (args.targets != nullptr) {
    // Without labels no output depends on another, so a row spreads over whole blocks.
    pass.positions *= pass.outputs;
    pass.outputs = 1;
  }
  return launch_loss<SquaredError>(queue, pass, static_cast<float>(args.positions * args.outputs));
}

}  // namespace millrace::cuda::kernels
