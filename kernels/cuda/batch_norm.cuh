#pragma once

#include "kernels/cuda/columns.cuh"

namespace millrace::cuda::kernels {

/// One channel's normalisation. Both directions use it, so the backward pass recomputes exactly the
/// ReLU mask that the forward pass applied.
struct Normaliser {
  float mean;
  float gain;  ///< scale * inverse deviation.
  float shift;

  /// Subtracting first keeps the deviation's digits when the mean is large.
  __device__ __forceinline__ float operator()(float x) const { return fmaf(x - mean, gain, shift); }
};

/// The offset of a thread's pack in a second pass, which runs from the last position to the first:
/// what the first pass read last may still be in the L2 cache.
template <typename P>
__device__ __forceinline__ std::int64_t reversed_offset(const Columns& columns,
                                                        const ColumnThread<P>& thread,
                                                        std::int64_t at) {
  const core::Extent piece = columns.piece(blockIdx.z);
  return (piece.begin + piece.end - 1 - at) * columns.channels + thread.channel;
}

/// Stores a piece's sums in the table. The last piece also clears what is left of its rank's part.
__device__ inline void publish(const core::NormShape& shape, core::PieceSums* table,
                               std::int64_t entry, const core::PieceSums& sums) {
  const std::int64_t size = shape.runs.most_pieces() * shape.channels;
  core::PieceSums* own = table + shape.runs.rank * size;
  store_global(own + entry, sums);
  if (entry / shape.channels + 1 == shape.pieces()) {
    for (entry += shape.channels; entry < size; entry += shape.channels) {
      store_global(own + entry, core::PieceSums{});
    }
  }
}

/// A thread merges one channel of the table, and calls finish(columns, run, channel, total) for
/// each of the given runs in turn.
template <typename Value, typename Finish>
__global__ void __launch_bounds__(kBlockThreads)
    merge_pieces_kernel(Columns columns, core::NormShape shape, core::Extent runs,
                        const core::PieceSums* table, Finish finish) {
  const auto c = static_cast<int>(grid_thread());
  for (std::int64_t run = runs.begin; c < columns.count && run < runs.end; ++run) {
    Value total{};
    for (int rank = 0; rank < shape.runs.ranks; ++rank) {
      if (const std::int64_t rows = shape.runs.piece(run, rank).size(); rows > 0) {
        const core::PieceSums* line = table + shape.table_line(run, rank) + columns.first;
        total.merge(Value::of(rows * shape.positions, load_global(line + c)));
      }
    }
    finish.settle(columns, run, c, total);
  }
}

template <typename Value, typename Finish>
cudaError_t merge_pieces(const Queue& queue, const Columns& columns, core::Extent runs,
                         const Finish& finish) {
  return launch(merge_pieces_kernel<Value, Finish>,
                static_cast<unsigned>(divide_up(columns.count, kBlockThreads)), kBlockThreads,
                queue.stream, columns, finish.args.shape, runs,
                static_cast<const core::PieceSums*>(finish.args.table), finish);
}

/// The runs of a launch's pieces.
constexpr core::Extent runs_of(const core::NormShape& shape, const Columns& columns) {
  const std::int64_t first = shape.runs.held(shape.runs.rank).begin + columns.first_piece;
  return {first, first + columns.pieces};
}

}  // namespace millrace::cuda::kernels
