#include "core/random.hpp"
#include "kernels/cpu/loops.hpp"

namespace millrace::cpu {

void run(const Context& context, const core::DropoutForward& args) {
  const auto* x = static_cast<const float*>(args.x);
  auto* y = static_cast<float*>(args.y);
  const core::RandomKey key = *args.key;
  const float scale = 1 / (1 - args.probability);
  parallel_for(context, args.rows, args.row_elements, [=](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const std::uint64_t row_key = core::dropout_key(key.seed, args.layer, key.first_row + row);
      const Index first = row * args.row_elements;
#pragma omp simd
      for (Index element = 0; element < args.row_elements; ++element) {
        const bool kept = core::keeps(row_key, element, args.probability);
        // A product, so that dropping a NaN does not hide it.
        y[first + element] = x[first + element] * (kept ? scale : 0);
        args.mask[first + element] = kept ? 1 : 0;
      }
    }
  });
}

void run(const Context& context, const core::DropoutBackward& args) {
  const auto* dy = static_cast<const float*>(args.dy);
  const std::uint8_t* mask = args.mask;
  auto* dx = static_cast<float*>(args.dx);
  const float scale = 1 / (1 - args.probability);
  parallel_for(context, args.count, 1, [=](Range range) {
#pragma omp simd
    for (Index i = range.begin; i < range.end; ++i) {
      dx[i] = dy[i] * (mask[i] != 0 ? scale : 0);
    }
  });
}

}  // namespace millrace::cpu
