// Average pooling, with the mapping of pixels.cuh. Global pooling has too few outputs for a thread
// each, so there a block takes one row and one tile of channels, as in columns.cuh.

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/pooling.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Of the window that starts at this pixel.
__device__ __forceinline__ float area_of(const Image& input, const core::Window& window, int top,
                                         int left) {
  return core::PoolShape{{1, input.height, input.width}, window}.area_from(top, left);
}

/// A thread makes one pack of y. It reads that pack's window and writes y once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    average_pool_forward_kernel(Image output, Image input, core::Window window, const void* x,
                                void* y) {
  for_each_pack<P>(output, [&](const Pixel& at, std::int64_t offset) {
    float sums[P::kWidth] = {};
    for_each_in_window<P>(input, window, x, at, [&](int /*entry*/, const P& pack) {
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        sums[i] += pack[i];
      }
    });
    const float area = area_of(input, window, at.y * window.stride_height - window.pad_height,
                               at.x * window.stride_width - window.pad_width);
    P::generate([&](int i) { return sums[i] / area; }).store(y, offset);
  });
}

/// A thread makes one pack of dx. It reads dy's terms at the windows that hold it.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    average_pool_backward_kernel(Image input, Image output, core::Window window, core::Terms dy,
                                 void* dx) {
  for_each_pack<P>(input, [&](const Pixel& at, std::int64_t offset) {
    const float whole = area_of(input, window, -window.pad_height, -window.pad_width);
    float sums[P::kWidth] = {};
    for_each_covering(
        output, window, at, [&](std::int64_t from) { return TermPacks<P>::load(dy, from); },
        [&](int entry, const TermPacks<P>& terms) {
          const P total = terms.total(dy);
          const float gain = window.extra_height + window.extra_width == 0
                                 ? 1.0F
                                 : whole / area_of(input, window, at.y - entry / window.width,
                                                   at.x - entry % window.width);
#pragma unroll
          for (int i = 0; i < P::kWidth; ++i) {
            sums[i] = fmaf(total[i], gain, sums[i]);
          }
        });
    P::generate([&](int i) { return sums[i] / whole; }).store(dx, offset);
  });
}

/// blockIdx.y strides over the rows. Reads x once and writes y once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    global_pool_forward_kernel(Columns columns, std::int64_t rows, const void* x, void* y) {
  const ColumnThread<P> thread(columns);
  const core::Extent own = thread.within(columns.piece(0), 0);
  for (std::int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
    Sum<float> sums[P::kWidth] = {};
    batched<4>(
        own.begin, own.end, thread.step(),
        [&](std::int64_t at) { return P::load(x, thread.offset(row * columns.positions + at)); },
        [&](std::int64_t /*at*/, const P& pack) {
#pragma unroll
          for (int i = 0; i < P::kWidth; ++i) {
            sums[i].value += pack[i];
          }
        });
    const float mean = thread.merge(sums).value / static_cast<float>(columns.positions);
    if (thread.owns_channel()) {
      ScalarOf<P>::generate([&](int /*i*/) {
        return mean;
      }).store(y, row * columns.channels + columns.first + thread.owned_channel());
    }
  }
}

/// blockIdx.y strides over the rows. Reads dy's terms once and writes dx once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads)
    global_pool_backward_kernel(Columns columns, std::int64_t rows, core::Terms dy, void* dx) {
  __shared__ float shares[kMaxTileChannels];
  const ColumnThread<P> thread(columns);
  const core::Extent own = thread.within(columns.piece(0), 0);
  for (std::int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
    if (thread.owns_channel()) {
      const std::int64_t offset = row * columns.channels + columns.first + thread.owned_channel();
      shares[thread.owned_slot()] = TermPacks<ScalarOf<P>>::load(dy, offset).total(dy)[0] /
                                    static_cast<float>(columns.positions);
    }
    __syncthreads();
    for (std::int64_t at = own.begin; at < own.end; at += thread.step()) {
      P::generate([&](int i) {
        return shares[thread.slot(i)];
      }).store(dx, thread.offset(row * columns.positions + at));
    }
    __syncthreads();
  }
}

bool is_global(const core::PoolShape& shape) {
  return shape.window.height == shape.input.height && shape.window.width == shape.input.width &&
         shape.window.pad_height == 0 && shape.window.pad_width == 0;
}

template <typename P, typename Kernel, typename Source>
cudaError_t launch_global_pool(const Queue& queue, Kernel kernel, const core::ImageShape& image,
                               Source source, void* destination) {
  const std::int64_t positions = image.height * image.width;
  return for_each_span<P>(queue, {positions, image.channels}, [&](Columns columns) {
    columns.slabs = 1;  // A block takes all the positions of a row.
    const std::int64_t most = divide_up(std::int64_t{4} * queue.multiprocessors, columns.grid.x);
    return launch(kernel, dim3(columns.grid.x, share_out(image.rows, most, most)), kBlockThreads,
                  queue.stream, columns, image.rows, source, destination);
  });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::AveragePoolForward& args) {
  if (!Image::holds(args.shape.input)) {
    return cudaErrorInvalidValue;
  }
  return with_pack(queue, args.shape.input.channels, [&]<typename P>(P) {
    if (is_global(args.shape)) {
      return launch_global_pool<P>(queue, global_pool_forward_kernel<P>, args.shape.input, args.x,
                                   args.y);
    }
    return launch_over_pixels<P>(queue, average_pool_forward_kernel<P>, args.shape.output(),
                                 Image::of(args.shape.input), args.shape.window, args.x, args.y);
  });
}

cudaError_t run(const Queue& queue, const core::AveragePoolBackward& args) {
  return with_pack(queue, args.shape.input.channels, [&]<typename P>(P) {
    if (is_global(args.shape)) {
      return launch_global_pool<P>(queue, global_pool_backward_kernel<P>, args.shape.input, args.dy,
                                   args.dx);
    }
    return launch_over_pixels<P>(queue, average_pool_backward_kernel<P>, args.shape.input,
                                 Image::of(args.shape.output()), args.shape.window, args.dy,
                                 args.dx);
  });
}

}  // namespace millrace::cuda::kernels
