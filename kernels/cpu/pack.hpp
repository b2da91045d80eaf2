#pragma once

#include <cstdint>
#include <cstring>

namespace millrace::cpu {

/// Eight floats, for kernels that must keep many values in registers. The compiler maps it to
/// whatever vectors the target has.
using Pack = float __attribute__((vector_size(32)));
constexpr int kPackWidth = 8;

inline Pack load_pack(const float* source) {
  Pack pack;
  std::memcpy(&pack, source, sizeof(pack));
  return pack;
}

inline void store_pack(float* destination, const Pack& pack) {
  std::memcpy(destination, &pack, sizeof(pack));
}

/// Picks lanes of `a`, and from index 8 on of `b`.
template <int... kLanes>
Pack shuffle(const Pack& a, const Pack& b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLanes...);
#else
  using Lanes = std::int32_t __attribute__((vector_size(32)));
  return __builtin_shuffle(a, b, Lanes{kLanes...});
#endif
}

/// target[j][i] = source[i][j] for a square of eight Packs, in shuffles that AVX2 has.
inline void transpose_square(const float* source, std::int64_t source_stride, float* target,
                             std::int64_t target_stride) {
  Pack rows[kPackWidth];
  Pack pairs[kPackWidth];
#pragma GCC unroll 8
  for (int i = 0; i < kPackWidth; ++i) {
    rows[i] = load_pack(source + i * source_stride);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kPackWidth; i += 2) {
    const Pack a = rows[i];
    const Pack b = rows[i + 1];
    pairs[i] = shuffle<0, 8, 1, 9, 4, 12, 5, 13>(a, b);
    pairs[i + 1] = shuffle<2, 10, 3, 11, 6, 14, 7, 15>(a, b);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kPackWidth; i += 2) {
    const Pack a = pairs[i / 4 * 4 + i / 2 % 2];
    const Pack b = pairs[i / 4 * 4 + i / 2 % 2 + 2];
    rows[i] = shuffle<0, 1, 8, 9, 4, 5, 12, 13>(a, b);
    rows[i + 1] = shuffle<2, 3, 10, 11, 6, 7, 14, 15>(a, b);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const Pack a = rows[i];
    const Pack b = rows[i + 4];
    store_pack(target + i * target_stride, shuffle<0, 1, 2, 3, 8, 9, 10, 11>(a, b));
    store_pack(target + (i + 4) * target_stride, shuffle<4, 5, 6, 7, 12, 13, 14, 15>(a, b));
  }
}

/// The same for a source of any size.
inline void transpose_block(const float* source, std::int64_t source_stride, std::int64_t rows,
                            std::int64_t columns, float* target, std::int64_t target_stride) {
  const std::int64_t whole_rows = rows / kPackWidth * kPackWidth;
  const std::int64_t whole_columns = columns / kPackWidth * kPackWidth;
  for (std::int64_t j = 0; j < whole_columns; j += kPackWidth) {
    for (std::int64_t i = 0; i < whole_rows; i += kPackWidth) {
      transpose_square(source + i * source_stride + j, source_stride,
                       target + j * target_stride + i, target_stride);
    }
  }
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      target[j * target_stride + i] = source[i * source_stride + j];
    }
  }
}

}  // namespace millrace::cpu
