#include "kernels/cpu/product.hpp"

#include <gtest/gtest.h>

#include "backend/cpu/kernel_rig.hpp"

namespace millrace::cpu {
namespace {

/// Small whole numbers, whose products sum exactly in any order, with NaN between the rows.
struct Padded {
  Padded(std::int64_t rows, std::int64_t columns, bool turned, std::mt19937& engine)
      : transposed(turned), stride((turned ? rows : columns) + 3) {
    values.assign((turned ? columns : rows) * stride, NAN);
    for (std::int64_t i = 0; i < rows * columns; ++i) {
      at(i / columns, i % columns) = static_cast<float>(engine() % 9) - 4;
    }
  }

  float& at(std::int64_t i, std::int64_t j) {
    return values[transposed ? j * stride + i : i * stride + j];
  }
  [[nodiscard]] Operand operand() const { return {values.data(), stride, transposed}; }

  bool transposed;
  std::int64_t stride;
  std::vector<float> values;
};

TEST(CpuProduct, TheRegisterKernelIsExactForEveryLayoutAndRemainder) {
  std::mt19937 engine(3);
  for (int trial = 0; trial < 8 * 15; ++trial) {
    const std::int64_t rows = 1 + trial / 8;
    const bool large = trial / 8 == 6;  // Several pieces of the depth and of the columns.
    const std::int64_t columns = large ? 336 : 16 * (1 + engine() % 6);
    const std::int64_t depth = large ? 501 : 1 + engine() % 40;
    const bool accumulate = (trial & 4) != 0;
    Padded left(rows, depth, (trial & 1) != 0, engine);
    Padded right(depth, columns, (trial & 2) != 0, engine);
    Padded before(rows, columns, false, engine);
    Padded result = before;
    multiply_in_registers({rows, columns, depth, left.operand(), right.operand(),
                           result.values.data(), result.stride, accumulate});
    for (std::int64_t i = 0; i < rows; ++i) {
      for (std::int64_t j = 0; j < columns; ++j) {
        double sum = accumulate ? before.at(i, j) : 0;
        for (std::int64_t k = 0; k < depth; ++k) {
          sum += left.at(i, k) * right.at(k, j);
        }
        ASSERT_EQ(result.at(i, j), sum) << "trial " << trial << " at " << i << ", " << j;
      }
      ASSERT_TRUE(std::isnan(result.at(i, columns))) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace millrace::cpu
