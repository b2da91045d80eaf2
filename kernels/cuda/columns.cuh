#pragma once

// The mapping of kernels over x[positions][channels] that keep something for each channel.
//
// blockIdx.x picks a tile of channels, 64 bytes wide. `lanes` neighbouring threads span the tile
// with a pack each, so a block covers 256 / lanes positions in a round. The rounds are dealt out to
// slabs, of which a block takes every gridDim.y-th. For batch norm, blockIdx.z picks the piece of a
// run (see core::Runs); other kernels have one piece.
//
// Each slab has a partial sum of its own. So the order of a sum follows from the lanes and the
// slabs, however many blocks and launches share the work.

#include <cmath>

#include "core/norm_primitives.hpp"
#include "kernels/cuda/grid.cuh"

namespace millrace::cuda::kernels {

constexpr int kMaxTileChannels = 32;
/// Two blocks on a multiprocessor leave a thread 128 registers, enough for eight loads in flight.
constexpr int kColumnBlocks = 2;
// More channels, counted over all pieces, or more partial sums, take several launches. That bounds
// the scratch memory.
constexpr std::int64_t kMaxSpanChannels = 32768;
constexpr std::int64_t kMaxPartials = 131072;

/// The blocks that run at once while NCCL holds a quarter of the multiprocessors. A larger grid
/// would then end in a second, nearly empty wave.
inline std::int64_t resident_blocks(const Queue& queue) {
  return std::max(kColumnBlocks * (queue.multiprocessors * 3 / 4), 1);
}

/// What decides the order of a sum.
struct Tiling {
  int lanes;
  std::int64_t tile_channels;
  std::int64_t tiles;
  std::int64_t tile_bytes;  ///< Over all positions.
  std::int64_t slabs;

  /// How many tiles of that many tensors the cache holds. At least one.
  [[nodiscard]] std::int64_t cached_tiles(const Queue& queue, int tensors) const {
    return std::clamp<std::int64_t>(queue.cache_bytes / (tensors * tile_bytes), 1, tiles);
  }
};

template <typename P>
Tiling tiling_of(const Queue& queue, const core::NormShape& shape) {
  constexpr int kTileLanes = P::kWidth == 1 ? kMaxTileChannels : core::kTileBytes / sizeof(P);
  const std::int64_t rows = shape.runs.share(shape.runs.rank).size();
  Tiling tiling{power_of_two_for(shape.channels / P::kWidth, kTileLanes)};
  tiling.tile_channels = std::int64_t{tiling.lanes} * P::kWidth;
  tiling.tiles = divide_up(shape.channels, tiling.tile_channels);
  tiling.tile_bytes = rows * shape.positions * tiling.lanes * std::int64_t{sizeof(P)};
  const std::int64_t rounds =
      divide_up(std::min(rows, shape.runs.length) * shape.positions, kBlockThreads / tiling.lanes);
  // Every block of a second pass reads its tile's partial sums, which must stay a small part of its
  // work.
  const std::int64_t most = std::min<std::int64_t>(
      queue.multiprocessors, std::llround(2 * std::sqrt(static_cast<double>(rounds))));
  const auto filling = [&](std::int64_t tiles, std::int64_t least_rounds) {
    return std::clamp<std::int64_t>(resident_blocks(queue) / (tiles * shape.pieces()), 1,
                                    std::min(most, divide_up(rounds, least_rounds)));
  };
  // Enough slabs to fill the GPU with all the tiles, or a multiple that fills it with a span.
  const std::int64_t few = filling(tiling.tiles, 8);
  tiling.slabs = few * std::max<std::int64_t>(filling(tiling.cached_tiles(queue, 2), 16) / few, 1);
  return tiling;
}

/// The channels and pieces that one launch covers.
struct Columns {
  std::int64_t positions;
  std::int64_t channels;  ///< Of the whole tensor.
  std::int64_t first;
  int count;
  int lanes;
  unsigned slabs;
  std::int64_t run_positions;
  std::int64_t origin;  ///< Where the first piece's run starts. Below 0 if that is on another rank.
  std::int64_t first_piece;
  dim3 grid;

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

  /// Likewise among the partial sums, which are [pieces][slabs][channels of the span].
  [[nodiscard]] constexpr unsigned partial(unsigned piece, unsigned slab, int c) const {
    return (piece * slabs + slab) * count + c;
  }
};

/// Calls `function` with the Columns of each span of at most `span_tiles` tiles, until one fails.
template <typename Function>
cudaError_t for_each_span(const Queue& queue, const core::NormShape& shape, const Tiling& tiling,
                          std::int64_t span_tiles, Function function) {
  const core::Runs& runs = shape.runs;
  const core::Extent own = runs.share(runs.rank);
  const std::int64_t room = std::min(kMaxSpanChannels, kMaxPartials / tiling.slabs);
  const std::int64_t width =
      std::min(span_tiles, room / tiling.tile_channels) * tiling.tile_channels;
  for (std::int64_t first = 0; first < shape.channels; first += width) {
    const std::int64_t count = std::min(width, shape.channels - first);
    const std::int64_t tiles = divide_up(count, tiling.tile_channels);
    for (std::int64_t piece = 0; piece < shape.pieces(); piece += room / count) {
      const std::int64_t pieces = std::min(room / count, shape.pieces() - piece);
      const std::int64_t turns = divide_up(
          tiling.slabs, std::max<std::int64_t>(resident_blocks(queue) / (tiles * pieces), 1));
      const std::int64_t origin = runs.run(runs.held(runs.rank).begin + piece).begin - own.begin;
      const dim3 grid(static_cast<unsigned>(tiles),
                      static_cast<unsigned>(divide_up(tiling.slabs, turns)),
                      static_cast<unsigned>(pieces));
      const cudaError_t status = function(
          Columns{own.size() * shape.positions, shape.channels, first, static_cast<int>(count),
                  tiling.lanes, static_cast<unsigned>(tiling.slabs), runs.length * shape.positions,
                  origin * shape.positions, piece, grid});
      if (status != cudaSuccess) {
        return status;
      }
    }
  }
  return cudaSuccess;
}

/// The same, with spans as wide as they can be.
template <typename P, typename Function>
cudaError_t for_each_span(const Queue& queue, const core::NormShape& shape, Function function) {
  const Tiling tiling = tiling_of<P>(queue, shape);
  return for_each_span(queue, shape, tiling, tiling.tiles, function);
}

/// Room for kMaxPartials of each of two sums.
template <typename Value>
Value* partials_in(const Queue& queue) {
  static_assert(2 * kMaxPartials * sizeof(Value) <= kScratchBytes);
  return reinterpret_cast<Value*>(queue.scratch);
}

/// A thread's place in the mapping.
template <typename P>
struct ColumnThread {
  const Columns& columns;
  int lane;
  int tile_first;  ///< The tile's first channel, counted from the span's.
  int tile_count;
  std::int64_t channel;  ///< The thread's first, counted from the tensor's.

  __device__ explicit ColumnThread(const Columns& span)
      : columns(span), lane(static_cast<int>(threadIdx.x) & (span.lanes - 1)) {
    const int width = columns.lanes * P::kWidth;
    tile_first = static_cast<int>(blockIdx.x) * width;
    tile_count = columns.count - tile_first < width ? columns.count - tile_first : width;
    channel = columns.first + tile_first + lane * P::kWidth;
  }

  /// Whether the thread looks after one channel of the tile, and gets the results of merges for it.
  [[nodiscard]] __device__ bool owns_channel() const {
    return static_cast<int>(threadIdx.x) < tile_count;
  }
  /// That channel, counted from the span's first.
  [[nodiscard]] __device__ int owned_channel() const {
    return tile_first + static_cast<int>(threadIdx.x);
  }

  /// Where a table in shared memory has element i of the thread's pack. The lanes are neighbours
  /// there, so that they do not meet in a bank.
  [[nodiscard]] __device__ int slot(int i) const {
    return i * (kMaxTileChannels / P::kWidth) + lane;
  }
  [[nodiscard]] __device__ int owned_slot() const {
    return threadIdx.x % P::kWidth * (kMaxTileChannels / P::kWidth) + threadIdx.x / P::kWidth;
  }

  [[nodiscard]] __device__ std::int64_t offset(std::int64_t position) const {
    return position * columns.channels + channel;
  }
  /// The place of the thread's pack if each tile lay by itself, one after the other.
  [[nodiscard]] __device__ std::int64_t place_by_tile(std::int64_t position) const {
    return (columns.first + tile_first) / P::kWidth * columns.positions +
           position * (tile_count / P::kWidth) + lane;
  }

  [[nodiscard]] __device__ std::int64_t step() const {
    return columns.slabs * (kBlockThreads / columns.lanes);
  }
  /// The thread takes every `step()`-th of the result's positions. Empty past the last channel.
  [[nodiscard]] __device__ core::Extent within(core::Extent all, unsigned slab) const {
    return {all.begin + (slab * kBlockThreads + threadIdx.x) / columns.lanes,
            lane * P::kWidth < tile_count ? all.end : 0};
  }

  /// Calls visit(slab, the thread's positions) for each of the block's slabs of its piece.
  template <typename Visit>
  __device__ __forceinline__ void for_each_slab(Visit visit) const {
    for (unsigned slab = blockIdx.y; slab < columns.slabs; slab += gridDim.y) {
      visit(slab, within(columns.piece(blockIdx.z), slab));
    }
  }

  /// `batched` over the thread's share of `all`, in the opposite order to `for_each_slab`: what a
  /// first pass read last may still be in the caches.
  template <int kBatch, typename Load, typename Use>
  __device__ __forceinline__ void walk_back(core::Extent all, Load load, Use use) const {
    for (unsigned turn = (columns.slabs - blockIdx.y + gridDim.y - 1) / gridDim.y; turn-- > 0;) {
      const core::Extent own = within(all, blockIdx.y + turn * gridDim.y);
      const std::int64_t last = own.begin + (own.size() - 1) / step() * step();
      batched<kBatch, std::int64_t>(
          0, own.size(), step(), [&](std::int64_t back) { return load(last - back); },
          [&](std::int64_t back, const auto& loaded) { use(last - back, loaded); });
    }
  }

  /// Merges each channel's values over the block.
  template <typename Value>
  __device__ __forceinline__ Value merge(const Value (&values)[P::kWidth]) const {
    return merge_warps<Value>([&](Value* row) {
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        const Value merged = merge_lanes(values[i], columns.lanes, kWarpThreads);
        if (static_cast<int>(threadIdx.x % kWarpThreads) < columns.lanes) {
          row[lane * P::kWidth + i] = merged;
        }
      }
    });
  }

  /// Stores that merge as a slab's partial sums.
  template <typename Value>
  __device__ __forceinline__ void store_partials(const Value (&values)[P::kWidth], unsigned slab,
                                                 Value* partials) const {
    const Value total = merge(values);
    if (owns_channel()) {
      store_global(partials + columns.partial(blockIdx.z, slab, owned_channel()), total);
    }
  }

  /// Merges the partial sums of a piece. Each warp takes every eighth slab.
  template <typename Value>
  __device__ __forceinline__ Value merge_partials(unsigned piece, const Value* partials) const {
    return merge_warps<Value>([&](Value* row) {
      const auto c = static_cast<int>(threadIdx.x % kWarpThreads);
      Value merged{};
      batched<8, unsigned>(
          threadIdx.x / kWarpThreads, c < tile_count ? columns.slabs : 0, kBlockWarps,
          [&](unsigned slab) {
            return load_global(partials + columns.partial(piece, slab, tile_first + c));
          },
          [&](unsigned /*slab*/, const Value& partial) { merged.merge(partial); });
      row[c] = merged;
    });
  }

 private:
  /// Each warp fills a row with a value for each channel, whose owner gets the merge of its column.
  /// What the block has stored before is visible to `fill`.
  template <typename Value, typename Fill>
  __device__ __forceinline__ Value merge_warps(Fill fill) const {
    __shared__ Value warps[kBlockWarps][kMaxTileChannels];
    __syncthreads();
    fill(warps[threadIdx.x / kWarpThreads]);
    __syncthreads();
    Value result{};
    if (owns_channel()) {
      for (const auto& row : warps) {
        result.merge(row[threadIdx.x]);
      }
    }
    return result;
  }
};

}  // namespace millrace::cuda::kernels
