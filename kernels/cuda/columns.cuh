#pragma once

// The mapping of kernels over x[positions][channels] that keep something for each channel.
//
// A block owns a tile of channels, 128 bytes wide, and one slab of the positions. `lanes`
// neighbouring threads span the tile with a pack each, so a block covers 256 / lanes positions in a
// round. blockIdx.x picks the tile and blockIdx.y the slab; slabs are interleaved round by round. A
// thread never changes channels, so their constants and sums stay in its registers. For batch norm,
// blockIdx.z picks the piece of a run (see core::Runs); other kernels have one piece.

#include "core/norm_primitives.hpp"
#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {

constexpr int kMaxTileChannels = 64;
/// Two blocks on a multiprocessor leave a thread 128 registers, enough for eight loads in flight.
constexpr int kColumnBlocks = 2;
/// More channels, counted over all pieces, take several launches, which bounds the scratch memory.
constexpr std::int64_t kMaxSpanChannels = 32768;

/// The channels and pieces that one launch covers.
struct Columns {
  std::int64_t positions;
  std::int64_t channels;  ///< Of the whole tensor.
  std::int64_t first;
  int count;
  int lanes;
  unsigned tiles;
  unsigned slabs;
  std::int64_t run_positions;
  std::int64_t origin;  ///< Where the first piece's run starts. Below 0 if that is on another rank.
  std::int64_t first_piece;
  unsigned pieces;

  [[nodiscard]] dim3 grid() const { return {tiles, slabs, pieces}; }

  /// The positions of one of the launch's pieces.
  [[nodiscard]] constexpr core::Extent piece(unsigned index) const {
    const std::int64_t begin = origin + index * run_positions;
    const std::int64_t end = begin + run_positions;
    return {begin > 0 ? begin : 0, end < positions ? end : positions};
  }

  /// Where a channel of the span lies in a tensor of [pieces][channels].
  [[nodiscard]] constexpr std::int64_t entry(unsigned piece, int c) const {
    return (first_piece + piece) * channels + first + c;
  }
};

/// Calls `function` with the Columns of each launch, until one fails.
template <typename P, typename Function>
cudaError_t for_each_span(const Queue& queue, const core::NormShape& shape, Function function) {
  const core::Runs& runs = shape.runs;
  const core::Extent own = runs.share(runs.rank);
  const std::int64_t longest = std::min(own.size(), runs.length) * shape.positions;
  for (std::int64_t first = 0; first < shape.channels; first += kMaxSpanChannels) {
    const auto count = static_cast<int>(std::min(kMaxSpanChannels, shape.channels - first));
    const int lanes = power_of_two_for(count / P::kWidth, P::kWidth == 1 ? kWarpThreads : 8);
    const auto tiles = static_cast<unsigned>(divide_up(count, std::int64_t{lanes} * P::kWidth));
    for (std::int64_t piece = 0; piece < shape.pieces(); piece += kMaxSpanChannels / count) {
      const auto pieces =
          static_cast<unsigned>(std::min(kMaxSpanChannels / count, shape.pieces() - piece));
      const unsigned slabs =
          share_out(divide_up(longest, kBlockThreads / lanes),
                    divide_up(queue.multiprocessors, std::int64_t{tiles} * pieces),
                    std::min(kColumnBlocks * queue.multiprocessors, 1024) / (tiles * pieces));
      const std::int64_t origin = runs.run(runs.held(runs.rank).begin + piece).begin - own.begin;
      const cudaError_t status = function(
          Columns{own.size() * shape.positions, shape.channels, first, count, lanes, tiles, slabs,
                  runs.length * shape.positions, origin * shape.positions, piece, pieces});
      if (status != cudaSuccess) {
        return status;
      }
    }
  }
  return cudaSuccess;
}

/// A thread's place in the mapping.
template <typename P>
struct ColumnThread {
  int lanes;
  int lane;
  int tile_first;  ///< The tile's first channel, counted from the span's.
  int tile_count;
  std::int64_t channel;  ///< The thread's first, counted from the tensor's.
  std::int64_t first_position;
  std::int64_t end_position;  ///< 0 for a thread past the last channel.
  std::int64_t step;

  __device__ ColumnThread(const Columns& columns, unsigned slab, unsigned slabs)
      : lanes(columns.lanes), lane(static_cast<int>(threadIdx.x) & (lanes - 1)) {
    const unsigned round = kBlockThreads / lanes;
    tile_first = static_cast<int>(blockIdx.x) * lanes * P::kWidth;
    const int left = columns.count - tile_first;
    tile_count = left < lanes * P::kWidth ? left : lanes * P::kWidth;
    channel = columns.first + tile_first + lane * P::kWidth;
    const core::Extent piece = columns.piece(blockIdx.z);
    first_position = piece.begin + slab * round + threadIdx.x / lanes;
    end_position = lane * P::kWidth < tile_count ? piece.end : 0;
    step = slabs * round;
  }

  __device__ explicit ColumnThread(const Columns& columns)
      : ColumnThread(columns, blockIdx.y, columns.slabs) {}

  /// Whether the thread looks after one channel of the tile, in `share` and after `merge`.
  [[nodiscard]] __device__ bool owns_channel() const {
    return static_cast<int>(threadIdx.x) < tile_count;
  }
  /// That channel, counted from the span's first.
  [[nodiscard]] __device__ int owned_channel() const {
    return tile_first + static_cast<int>(threadIdx.x);
  }

  /// Gives each thread make(c) for its channels. A block evaluates it once for each c.
  template <typename Constant, typename Make>
  __device__ __forceinline__ void share(Constant (&constants)[P::kWidth], Make make) const {
    __shared__ Constant tile[kMaxTileChannels];
    if (threadIdx.x < kMaxTileChannels) {
      tile[threadIdx.x] = owns_channel() ? make(owned_channel()) : Constant{};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      constants[i] = tile[lane * P::kWidth + i];
    }
  }

  /// `batched` over the thread's positions.
  template <int kBatch, typename Load, typename Use>
  __device__ __forceinline__ void walk(Load load, Use use) const {
    batched<kBatch>(first_position, end_position, step, load, use);
  }

  /// Merges each channel's values over the block. The thread that owns a channel gets its result.
  template <typename Value>
  __device__ __forceinline__ Value merge(const Value (&values)[P::kWidth]) const {
    __shared__ Value warps[kBlockWarps][kMaxTileChannels];
#pragma unroll
    for (int i = 0; i < P::kWidth; ++i) {
      const Value merged = merge_lanes(values[i], lanes, kWarpThreads);
      if (static_cast<int>(threadIdx.x % kWarpThreads) < lanes) {
        warps[threadIdx.x / kWarpThreads][lane * P::kWidth + i] = merged;
      }
    }
    __syncthreads();
    Value result{};
    if (owns_channel()) {
      for (int warp = 0; warp < kBlockWarps; ++warp) {
        result.merge(warps[warp][threadIdx.x]);
      }
    }
    return result;
  }

  /// Stores the block's merged values in partials[channel][piece][slab].
  template <typename Value>
  __device__ __forceinline__ void store_partials(const Value (&values)[P::kWidth],
                                                 Value* partials) const {
    const Value merged = merge(values);
    if (owns_channel()) {
      store_global(partials + (owned_channel() * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y,
                   merged);
    }
  }
};

/// Partials fill the first half of the scratch memory at most: a launch has one slab, or at most
/// 1024 blocks. The second half is free for values that a second pass needs.
template <typename Value>
Value* partials_in(const Queue& queue) {
  static_assert(std::max<std::int64_t>(kMaxSpanChannels, std::int64_t{1024} * kMaxTileChannels) *
                    sizeof(Value) <=
                kScratchBytes / 2);
  return reinterpret_cast<Value*>(queue.scratch);
}

/// `group` neighbouring threads merge the partials of one channel, and the first of them calls
/// finish(columns, piece, channel, total) for each piece in turn. Reads the partials once.
template <typename Value, typename Finish>
__global__ void __launch_bounds__(kBlockThreads)
    finish_columns_kernel(Columns columns, unsigned group, const Value* partials, Finish finish) {
  const auto channel = static_cast<int>(grid_thread() / group);
  const unsigned member = threadIdx.x % group;
  for (unsigned piece = 0; piece < columns.pieces; ++piece) {
    const Value* own = partials + (channel * columns.pieces + piece) * columns.slabs;
    Value total{};
    batched<8>(
        member, channel < columns.count ? columns.slabs : 0, group,
        [&](unsigned slab) { return load_global(own + slab); },
        [&](unsigned /*slab*/, const Value& partial) { total.merge(partial); });
    total = merge_lanes(total, 1, static_cast<int>(group));
    if (member == 0 && channel < columns.count) {
      finish(columns, piece, channel, total);
    }
  }
}

template <typename Value, typename Finish>
cudaError_t finish_columns(const Queue& queue, const Columns& columns, const Finish& finish) {
  const auto group =
      static_cast<unsigned>(power_of_two_for(divide_up(columns.slabs, 8), kWarpThreads));
  const auto blocks =
      static_cast<unsigned>(divide_up(std::int64_t{columns.count} * group, kBlockThreads));
  return launch(finish_columns_kernel<Value, Finish>, blocks, kBlockThreads, queue.stream, columns,
                group, static_cast<const Value*>(partials_in<Value>(queue)), finish);
}

}  // namespace millrace::cuda::kernels
