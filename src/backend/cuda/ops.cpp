#include "backend/cuda/ops.hpp"

#include <algorithm>

#include "backend/cuda/gemm.hpp"
#include "backend/cuda/norm_trial.hpp"
#include "backend/cuda/stream.hpp"
#include "backend/cuda/weight_gradients.hpp"
#include "kernels/cuda/launchers.hpp"

namespace millrace::cuda {
namespace {

static_assert(kernels::kScratchBytes <= core::kMinimumWorkspace);

class CudaOps final : public core::Ops {
 public:
  CudaOps(CudaDevice& device, core::Stream& stream, const core::OpsOptions& options)
      : device_(device),
        stream_(stream),
        context_(device.context()),
        choices_(device.choices(options.autotune_cache)),
        queue_{.stream = handle_of(stream),
               .dtype = core::activation_dtype(options.precision),
               .multiprocessors = device.gpu().multiprocessors,
               .scratch = options.workspace.data(),
               .cache_bytes = static_cast<std::int64_t>(
                   core::kUsableCache * static_cast<double>(device.gpu().l2_bytes))},
        gemm_(context_, queue_.stream, options),
        convolutions_(device, stream, options),
        weight_gradients_(device, stream, queue_, convolutions_, options.branch_workspace) {}

  void overlap(const std::function<void()>& enqueue) override {
    weight_gradients_.overlap(enqueue);
  }

  void prepare_norm(const core::NormProblem& problem) override {
    if (variant_for(problem) == core::NormVariant::fastest) {
      norms_.emplace_back(problem,
                          choose_norm_variant(device_, stream_, queue_, problem, choices_));
    }
  }

  void prepare_normalised_conv(const core::ConvShape& shape,
                               const core::Epilogue& epilogue) override {
    convolutions_.prepare_epilogue(shape, epilogue);
  }

  void prepare_conv(const core::ConvShape& shape, core::PassKind pass) override {
    convolutions_.prepare(shape, pass);
    if (pass == core::PassKind::weight_gradient) {
      weight_gradients_.prepare(shape);
    }
  }
  std::optional<core::ConvEngine> next_conv_engine(const core::ConvShape& shape,
                                                   core::PassKind pass) override {
    return convolutions_.next_engine(shape, pass);
  }

  void run(const core::Primitive& primitive) override {
    std::visit([this](const auto& args) { this->enqueue(args); }, primitive);
  }

 private:
  template <typename Args>
  void enqueue(Args args) {
    if constexpr (requires { args.variant; }) {
      if (args.variant == core::NormVariant::fastest) {
        args.variant = variant_for(kernels::problem_of(args));
      }
    }
    context_.call(Args::kName, [&] { return kernels::run(queue_, args); });
  }

  void enqueue(const core::Linear& args) { gemm_.run(args); }

  void enqueue(const core::NormalisedConvolution& args) {
    if (convolutions_.has_epilogue(args)) {
      context_.call(args.kName, [&] { return kernels::fold_norm(queue_, args); });
      convolutions_.run(args);
    } else {
      convolutions_.run({args.shape, core::PassKind::forward, args.norm.x, args.weights, args.y},
                        {});
      enqueue(args.norm_apart());
    }
  }

  void enqueue(const core::Convolution& args) {
    args.pass == core::PassKind::weight_gradient ? weight_gradients_.run(args)
                                                 : convolutions_.run(args);
  }

  [[nodiscard]] core::NormVariant variant_for(const core::NormProblem& problem) const {
    const auto found = std::ranges::find(norms_, problem, &ChosenNorm::first);
    return found != norms_.end() ? found->second : core::NormVariant::fastest;
  }

  using ChosenNorm = std::pair<core::NormProblem, core::NormVariant>;

  CudaDevice& device_;
  core::Stream& stream_;
  Context context_;
  AutotuneCache& choices_;
  kernels::Queue queue_;
  Gemm gemm_;
  Convolutions convolutions_;
  WeightGradients weight_gradients_;
  std::vector<ChosenNorm> norms_;
};

}  // namespace

std::unique_ptr<core::Ops> make_ops(CudaDevice& device, core::Stream& stream,
                                    const core::OpsOptions& options) {
  return std::make_unique<CudaOps>(device, stream, options);
}

}  // namespace millrace::cuda
