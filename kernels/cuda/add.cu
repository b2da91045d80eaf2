// Sums of tensors and the ReLU's gradient, with the mapping of elementwise.cuh.

#include "kernels/cuda/elementwise.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Reads each term once and writes y once.
struct AddTerms {
  core::Terms x;
  bool relu;
  void* y;

  template <typename P>
  __device__ TermPacks<P> load(std::int64_t offset) const {
    return TermPacks<P>::load(x, offset);
  }

  template <typename P>
  __device__ void finish(std::int64_t offset, const TermPacks<P>& terms) const {
    P total = terms.total(x);
    if (relu) {
      total = P::generate([&](int i) { return rectify(total[i]); });
    }
    total.store(y, offset);
  }
};

/// Reads each term and y once, and writes dx once.
struct ReluGradient {
  core::Terms dy;
  const void* y;
  void* dx;

  template <typename P>
  __device__ Both<TermPacks<P>, P> load(std::int64_t offset) const {
    return {TermPacks<P>::load(dy, offset), P::load(y, offset)};
  }

  template <typename P>
  __device__ void finish(std::int64_t offset, const Both<TermPacks<P>, P>& loaded) const {
    const P total = loaded.first.total(dy);
    P::generate([&](int i) { return loaded.second[i] > 0.0F ? total[i] : 0.0F; }).store(dx, offset);
  }
};

}  // namespace

cudaError_t run(const Queue& queue, const core::Add& args) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch_elementwise<P>(queue, args.count, AddTerms{args.x, args.relu, args.y});
  });
}

cudaError_t run(const Queue& queue, const core::ReluBackward& args) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch_elementwise<P>(queue, args.count, ReluGradient{args.dy, args.y, args.dx});
  });
}

}  // namespace millrace::cuda::kernels
