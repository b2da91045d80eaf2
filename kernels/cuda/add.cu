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

/// Reads the part once, and reads and writes the total once.
template <typename T>
struct Accumulate {
  const void* part;
  float* total;

  template <typename P>
  __device__ Both<Pack<T, P::kWidth>, P> load(std::int64_t offset) const {
    return {Pack<T, P::kWidth>::load(part, offset), P::load(total, offset)};
  }

  template <typename P>
  __device__ void finish(std::int64_t offset, const Both<Pack<T, P::kWidth>, P>& loaded) const {
    P::generate([&](int i) { return loaded.second[i] + loaded.first[i]; }).store(total, offset);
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

cudaError_t accumulate(const Queue& queue, std::int64_t count, const void* part, float* total) {
  return with_wide_pack(queue, [&]<typename P>(P) {
    return launch_elementwise<Pack<float, 4>>(queue, count,
                                              Accumulate<typename P::Element>{part, total});
  });
}

}  // namespace millrace::cuda::kernels
