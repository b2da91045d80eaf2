#include "backend/cpu/ops.hpp"

#include <limits>
#include <system_error>

#include "backend/cpu/host.hpp"
#include "kernels/cpu/kernels.hpp"
#include "support/text.hpp"

namespace millrace::cpu {
namespace {

static_assert(kMinimumScratchFloats * sizeof(float) <= core::kMinimumWorkspace);

void require_blas_sizes(const core::ConvShape& shape) {
  constexpr std::int64_t kLimit = std::numeric_limits<int>::max();
  const std::int64_t inputs = shape.input.channels * shape.window.height * shape.window.width;
  if (inputs > kLimit || shape.out_channels > kLimit) {
    support::fail(
        "a layer from {} to {} values a position passes BLAS's limit of {}; make it narrower",
        inputs, shape.out_channels, kLimit);
  }
}

class Ops final : public core::Ops {
 public:
  Ops(Stream& stream, std::span<std::byte> workspace, int threads, const std::vector<int>& cores)
      : team_(threads, [cores] { prepare_thread(cores); }),
        stream_(stream),
        context_{&team_,
                 {reinterpret_cast<float*>(workspace.data()), workspace.size() / sizeof(float)}} {}

  void keep_weights(std::span<std::byte> memory) override {
    stream_.enqueue([this, memory] {
      packed_weights_.reset(
          {reinterpret_cast<float*>(memory.data()), memory.size() / sizeof(float)});
      context_.packed_weights = memory.empty() ? nullptr : &packed_weights_;
    });
  }

  void prepare_conv(const core::ConvShape& shape, core::PassKind /*pass*/) override {
    require_blas_sizes(shape);
  }

  void run(const core::Primitive& primitive) override {
    std::visit([this](const auto& args) { this->enqueue(args); }, primitive);
  }

 private:
  /// The arguments are copied now, and what they point to is read when the kernel runs.
  template <typename Args>
  void enqueue(const Args& args) {
    stream_.enqueue([this, args] { cpu::run(context_, args); });
  }

  void enqueue(const core::NormalisedConvolution& args) {
    enqueue(
        core::Convolution{args.shape, core::PassKind::forward, args.norm.x, args.weights, args.y});
    enqueue(args.norm_apart());
  }

  /// A linear layer is a 1x1 convolution.
  void enqueue(const core::Linear& args) {
    const core::ConvShape shape{{args.shape.rows, 1, 1, args.shape.inputs}, args.shape.outputs, {}};
    require_blas_sizes(shape);
    enqueue(core::Convolution{shape, args.pass, args.first, args.second, args.result});
  }

  Team team_;
  Stream& stream_;
  Context context_;
  PanelCache packed_weights_;
};

}  // namespace

std::unique_ptr<core::Ops> make_ops(Stream& stream, std::span<std::byte> workspace, int threads,
                                    const std::vector<int>& cores) {
  if (std::ssize(workspace) < core::kMinimumWorkspace) {
    support::fail("a workspace of {} is too small for the CPU's kernels; give it at least {}",
                  support::format_bytes(std::ssize(workspace)),
                  support::format_bytes(core::kMinimumWorkspace));
  }
  try {
    return std::make_unique<Ops>(stream, workspace, threads, cores);
  } catch (const std::system_error& error) {
    support::fail<DeviceError>("cannot start {} threads for a CPU device ({}); use fewer threads",
                               threads, error.what());
  }
}

}  // namespace millrace::cpu
