#pragma once

// What both directions of batch norm share: one kernel, with the mapping of columns.cuh, that runs
// either half of a pass or both. A Direction says what the halves do:
//
//   Value                       what is summed, with `of`, `merge` and `shuffled`
//   Channel                     what the second half needs to know of a channel
//   sum(thread, partials)       the first half, on the block's slabs
//   settle(thread, norm, ...)   makes a Channel from a run's total, and keeps the books
//   apply(thread, channels)     the second half, on the block's slabs

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/pointwise.cuh"
#include "kernels/cuda/pooling.cuh"

namespace millrace::cuda::kernels {

/// What goes with the norm and its ReLU. Each is a kernel of its own. `mapped` has another function
/// in the ReLU's place.
enum class Form : std::uint8_t { plain, joined, shortcut, pooled, mapped };

/// One channel's normalisation. Both directions use it, so the backward pass recomputes exactly the
/// ReLU mask that the forward pass applied.
struct alignas(16) Normaliser {
  float mean;
  float gain;  ///< scale * inverse deviation.
  float shift;

  /// Subtracting first keeps the deviation's digits when the mean is large.
  __device__ __forceinline__ float operator()(float x) const { return fmaf(x - mean, gain, shift); }
};

/// What one launch does.
struct NormSteps {
  bool sums = false;
  bool settles = false;
  bool applies = false;
};

/// Whose total a block settles.
struct Settlement {
  std::int64_t run;
  std::int64_t piece;  ///< Among the launch's. Out of range if another rank holds the run.
  bool books;          ///< This block updates what all runs add to.
};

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

/// One channel's total over a run, from the sums of all ranks.
template <typename Value>
__device__ Value merge_table(const core::NormShape& shape, const core::PieceSums* table,
                             std::int64_t run, std::int64_t channel) {
  Value total{};
#pragma unroll 1
  for (int rank = 0; rank < shape.runs.ranks; ++rank) {
    if (const std::int64_t rows = shape.runs.piece(run, rank).size(); rows > 0) {
      const core::PieceSums* line = table + shape.table_line(run, rank);
      total.merge(Value::of(rows * shape.positions, load_global(line + channel)));
    }
  }
  return total;
}

/// The pixel at one of the positions of a tensor of such images.
__device__ __forceinline__ Pixel pixel_at(const core::ImageShape& image, std::int64_t position) {
  const auto width = static_cast<int>(image.width);
  const int pixels = static_cast<int>(image.height) * width;
  const std::int64_t row = position / pixels;
  const auto rest = static_cast<int>(position - row * pixels);
  return {row, rest / width, rest % width, 0};
}

/// Every block merges its own piece's partial sums. The first block of a tile goes through the runs
/// in `booked` instead, because what they add up to depends on their order.
template <typename P, typename Direction>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    batch_norm_kernel(Columns columns, Direction direction, NormSteps steps, core::Extent booked,
                      std::int64_t first_run, typename Direction::Value* partials) {
  using Value = typename Direction::Value;
  __shared__ typename Direction::Channel channels[Direction::kNorms][kMaxTileChannels];
  const ColumnThread<P> thread(columns);
  if (thread.owns_channel()) {
#pragma unroll
    for (int norm = 0; norm < Direction::kNorms; ++norm) {
      direction.start(thread, norm, channels[norm][thread.owned_slot()]);
    }
  }
  __syncthreads();
  if (steps.sums) {
    direction.sum(thread, channels, partials);
  }
  const auto& args = direction.args;
  const std::int64_t own_run = first_run + blockIdx.z;
  const bool books = blockIdx.y == 0 && blockIdx.z == 0;
  const core::Extent runs = books ? booked : core::Extent{own_run, own_run + 1};
  for (std::int64_t run = runs.begin; steps.settles && run < runs.end; ++run) {
#pragma unroll
    for (int norm = 0; norm < Direction::kNorms; ++norm) {
      Value total{};
      if (args.half != core::Half::second) {
        total = thread.merge_partials(static_cast<unsigned>(run - first_run),
                                      partials + norm * kMaxPartials);
      } else if (thread.owns_channel()) {
        total =
            merge_table<Value>(args.shape, args.table, run, columns.first + thread.owned_channel());
      }
      if (thread.owns_channel()) {
        direction.settle(thread, norm, {run, run - first_run, books}, total,
                         channels[norm][thread.owned_slot()]);
      }
    }
  }
  if (steps.applies) {
    __syncthreads();
    direction.apply(thread, channels);
  }
}

/// How many tensors the first half reads or writes.
constexpr int first_half_tensors(const core::NormProblem& problem) {
  return problem.backward ? (problem.residual ? 4 : 2) : (problem.shortcut ? 2 : 1);
}

/// Launches a pass. `wanted` says which steps it has, whichever launches they fall into.
template <typename P, typename Direction>
cudaError_t launch_norm(const Queue& queue, const Direction& direction, NormSteps wanted) {
  const auto& args = direction.args;
  const core::NormShape& shape = args.shape;
  const Tiling tiling = tiling_of<P>(queue, shape);
  const core::NormVariant variant = args.variant == core::NormVariant::fastest
                                        ? norm_variants(queue, problem_of(args)).front()
                                        : args.variant;
  const std::int64_t span_tiles =
      variant == core::NormVariant::by_spans && wanted.sums && wanted.applies
          ? std::min(tiling.cached_tiles(queue, first_half_tensors(problem_of(args))),
                     divide_up(tiling.tiles, 2))
          : tiling.tiles;
  return for_each_span(queue, shape, tiling, span_tiles, [&](const Columns& columns) {
    const std::int64_t first_run = shape.runs.held(shape.runs.rank).begin + columns.first_piece;
    core::Extent booked{first_run, first_run + columns.grid.z};
    if (Direction::kBooksOtherRanks && args.half == core::Half::second) {
      booked = {
          columns.first_piece == 0 ? 0 : booked.begin,
          columns.first_piece + columns.grid.z == shape.pieces() ? shape.runs.count() : booked.end};
    }
    const auto go = [&](dim3 grid, NormSteps steps) {
      return launch(batch_norm_kernel<P, Direction>, grid, kBlockThreads, queue.stream, columns,
                    direction, steps, booked, first_run,
                    partials_in<typename Direction::Value>(queue));
    };
    const dim3 block_for_each_tile(columns.grid.x);
    if (wanted.sums && variant == core::NormVariant::one_launch && columns.grid.z == 1) {
      return go(block_for_each_tile, wanted);
    }
    const cudaError_t status = wanted.sums ? go(columns.grid, {.sums = true}) : cudaSuccess;
    return status != cudaSuccess ? status
                                 : go(wanted.applies ? columns.grid : block_for_each_tile,
                                      {.settles = wanted.settles, .applies = wanted.applies});
  });
}

/// Launches Direction<a pack, form>{args, more...}.
template <template <typename, Form> typename Direction, typename Args, typename... More>
cudaError_t launch_form(const Queue& queue, Form form, NormSteps steps, const Args& args,
                        const More&... more) {
  if (form == Form::pooled && args.shape.positions > INT_MAX) {
    return cudaErrorInvalidValue;
  }
  return with_pack(queue, args.shape.channels, [&]<typename P>(P) {
    switch (form) {
      case Form::plain:
        return launch_norm<P>(queue, Direction<P, Form::plain>{args, more...}, steps);
      case Form::joined:
        return launch_norm<P>(queue, Direction<P, Form::joined>{args, more...}, steps);
      case Form::shortcut:
        return launch_norm<P>(queue, Direction<P, Form::shortcut>{args, more...}, steps);
      case Form::mapped:
        return launch_norm<P>(queue, Direction<P, Form::mapped>{args, more...}, steps);
      default:
        return launch_norm<P>(queue, Direction<P, Form::pooled>{args, more...}, steps);
    }
  });
}

}  // namespace millrace::cuda::kernels
