// BLAS packs both operands and clears the result before it multiplies. A convolution's products are
// too narrow to earn that back, so most go to a kernel that packs the right operand alone.

#include "kernels/cpu/product.hpp"

#include "kernels/cpu/loops.hpp"
#include "kernels/cpu/pack.hpp"

namespace millrace::cpu {
namespace {

/// Twelve sums, two factors and a broadcast take 15 of AVX2's 16 registers.
constexpr int kBlockRows = 6;
constexpr Index kPanelWidth = Index{2} * kPackWidth;
constexpr Index kLineFloats = 16;
/// A block's rows stay in the first-level cache, and the panels in the second.
constexpr Index kMaxDepth = 256;
constexpr Index kMaxPanelFloats = 1 << 16;

/// A part of the right operand, as data[columns / kPanelWidth][depth][kPanelWidth].
struct Panels {
  Range depth;
  Range columns;
  float* data = nullptr;

  [[nodiscard]] float* at(Index k, Index column) const {
    const Index j = column - columns.begin;
    return data + (j / kPanelWidth * depth.size() + k - depth.begin) * kPanelWidth +
           j % kPanelWidth;
  }
};

void fill_panels(Operand right, Panels panels) {
  const Range columns = panels.columns;
  if (!right.transposed) {
    const Index panel_floats = panels.depth.size() * kPanelWidth;
    for (Index k = panels.depth.begin; k < panels.depth.end; ++k) {
      float* target = panels.at(k, columns.begin);
      for (Index j = columns.begin; j < columns.end; j += kPanelWidth, target += panel_floats) {
        const float* source = right.data + k * right.stride + j;
        store_pack(target, load_pack(source));
        store_pack(target + kPackWidth, load_pack(source + kPackWidth));
      }
    }
    return;
  }
  for (Index j = columns.begin; j < columns.end; j += kPackWidth) {
    transpose_block(right.data + j * right.stride + panels.depth.begin, right.stride, kPackWidth,
                    panels.depth.size(), panels.at(panels.depth.begin, j), kPanelWidth);
  }
}

/// kRows rows of the result, a panel at a time. left(r, k) gives their factors, and `fetch` is
/// called before each panel.
template <int kRows, typename Left, typename Fetch>
void multiply_rows(Left left, Panels panels, const Product& product, Index row, Fetch fetch) {
  const Index stride = product.result_stride;
  float* result = product.result + row * stride;
  const bool accumulate = product.accumulate || panels.depth.begin > 0;
  const Index depth = panels.depth.size();
  const float* factors = panels.data;
  for (Index column = panels.columns.begin; column < panels.columns.end; column += kPanelWidth) {
    Pack sums[kRows][2] = {};
    fetch();
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      __builtin_prefetch(result + r * stride + column, 1);
    }
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k, factors += kPanelWidth) {
      const Pack low = load_pack(factors);
      const Pack high = load_pack(factors + kPackWidth);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        sums[r][0] += left(r, k) * low;
        sums[r][1] += left(r, k) * high;
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      float* target = result + r * stride + column;
      if (accumulate) {
        sums[r][0] += load_pack(target);
        sums[r][1] += load_pack(target + kPackWidth);
      }
      store_pack(target, sums[r][0]);
      store_pack(target + kPackWidth, sums[r][1]);
    }
  }
}

/// Calls body(first row, the number of rows as a constant) over the range.
template <typename Body>
void for_each_row_block(Range rows, Body body) {
  Index row = rows.begin;
  // Eight rows are better cut in halves: two would leave the multipliers waiting.
  for (; row + kBlockRows <= rows.end && row + 8 != rows.end; row += kBlockRows) {
    body(row, std::integral_constant<int, kBlockRows>{});
  }
  for (; row + 4 <= rows.end; row += 4) {
    body(row, std::integral_constant<int, 4>{});
  }
  for (; row < rows.end; ++row) {
    body(row, std::integral_constant<int, 1>{});
  }
}

/// Reads the left operand where it lies. The next block's rows are fetched a few lines at a time:
/// all at once they would stall the multipliers.
void multiply_plain(const Product product, Panels panels) {
  const Index stride = product.left.stride;
  const Index depth = panels.depth.size();
  const Index lines_a_panel =
      divide_up(kBlockRows * divide_up(depth, kLineFloats), panels.columns.size() / kPanelWidth);
  for_each_row_block({0, product.rows}, [=](Index row, auto count) {
    const float* first = product.left.data + row * stride + panels.depth.begin;
    const Index end = std::min<Index>(2 * count(), product.rows - row);
    const auto fetch = [=, next = Index{count()}, k = Index{0}]() mutable {
      for (Index line = 0; line < lines_a_panel && next < end; ++line) {
        __builtin_prefetch(first + next * stride + k, 0, 2);
        if ((k += kLineFloats) >= depth) {
          k = 0;
          ++next;
        }
      }
    };
    multiply_rows<count()>([=](int r, Index k) { return first[r * stride + k]; }, panels, product,
                           row, fetch);
  });
}

/// Each step of the depth takes a cache line of its own, and with a round stride those share a few
/// sets. So a block's factors are gathered first, if enough panels will use them.
void multiply_transposed(const Product product, Panels panels) {
  const Index stride = product.left.stride;
  const bool gather = panels.columns.size() > 4 * kPanelWidth;
  for_each_row_block({0, product.rows}, [=](Index row, auto count) {
    const float* first = product.left.data + panels.depth.begin * stride + row;
    Index step = stride;
    float gathered[kMaxDepth * count()];
    if (gather) {
      for (Index k = 0; k < panels.depth.size(); ++k) {
        std::memcpy(gathered + k * count(), first + k * stride, count() * sizeof(float));
      }
      first = gathered;
      step = count();
    }
    multiply_rows<count()>([=](int r, Index k) { return first[k * step + r]; }, panels, product,
                           row, [] {});
  });
}

/// Where vectors are not AVX2's, only BLAS has kernels that fit them.
bool registers_fit() {
#ifdef __x86_64__
  return has_avx2() && !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

/// For a microsecond or two, BLAS would spend as long again on locking a buffer.
bool is_tiny(const Product& product) {
  return product.depth * product.columns <= (1 << 16) / std::max<Index>(product.rows, 1);
}

/// A transposed left operand must be packed either way, which BLAS does better once it is large.
bool blas_packs_better(const Product& product) {
  return product.left.transposed && product.depth > 512 &&
         std::min(product.rows, product.columns) >= 128;
}

}  // namespace

void multiply_in_registers(const Product& product) {
  alignas(64) float data[kMaxPanelFloats];
  for_each_piece({0, product.depth}, kMaxDepth, [&](Range depth) {
    const Index width = kMaxPanelFloats / depth.size() / kPanelWidth * kPanelWidth;
    for_each_piece({0, product.columns}, width, [&](Range columns) {
      const Operand right = product.right;
      const auto fill = [=](float* target) {
        vectorised([=] { fill_panels(right, {depth, columns, target}); });
      };
      const PanelCache::Key key{right.data,
                                {right.transposed ? -right.stride : right.stride, depth.begin,
                                 depth.end, columns.begin, columns.end}};
      float* kept = product.cache != nullptr
                        ? product.cache->find(key, depth.size() * columns.size(), fill)
                        : nullptr;
      if (kept == nullptr) {
        fill(data);
      }
      const Panels panels{depth, columns, kept != nullptr ? kept : data};
      if (product.left.transposed) {
        vectorised([=] { multiply_transposed(product, panels); });
      } else {
        vectorised([=] { multiply_plain(product, panels); });
      }
    });
  });
}

void multiply(const Product& product) {
  if (product.columns % kPanelWidth == 0 &&
      (is_tiny(product) || (registers_fit() && !blas_packs_better(product)))) {
    multiply_in_registers(product);
  } else {
    multiply_with_blas(product);
  }
}

}  // namespace millrace::cpu
