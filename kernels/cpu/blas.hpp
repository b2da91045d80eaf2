#pragma once

// All that the project uses of OpenBLAS.

#include <cstdint>
#include <string>

namespace millrace::cpu {

class PanelCache;

/// A row-major matrix, or the transpose of one.
struct Operand {
  const float* data = nullptr;
  std::int64_t stride = 0;
  bool transposed = false;

  [[nodiscard]] Operand transpose() const { return {data, stride, !transposed}; }
};

struct Product {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  Operand left;
  Operand right;
  float* result = nullptr;
  std::int64_t result_stride = 0;
  bool accumulate = false;
  PanelCache* cache = nullptr;  ///< Optional, if the right operand is made of weights.
};

/// See `multiply`.
void multiply_with_blas(const Product& product);

/// While any of these lives, OpenBLAS starts no threads of its own. That setting belongs to the
/// process, so the last one to go puts it back.
class SingleThreadedBlas {
 public:
  SingleThreadedBlas();
  SingleThreadedBlas(const SingleThreadedBlas&) = delete;
  SingleThreadedBlas& operator=(const SingleThreadedBlas&) = delete;
  ~SingleThreadedBlas();

  /// For each thread that will multiply: an OpenMP build keeps the setting by thread.
  static void adopt_thread();
};

/// Why the loaded OpenBLAS will be slow, and the remedy. Empty if it will not.
std::string blas_warning();

}  // namespace millrace::cpu
