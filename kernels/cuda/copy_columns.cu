#include "kernels/cuda/columns.cuh"

namespace millrace::cuda::kernels {
namespace {

/// Has the mapping of columns.cuh. Reads and writes each copied element once.
template <typename P>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks)
    copy_columns_kernel(Columns columns, core::ColumnCopy args) {
  const ColumnThread<P> thread(columns);
  thread.template walk_back<8>(
      columns.piece(0),
      [&](std::int64_t at) {
        return P::load(args.source, at * args.source_width + args.source_offset + thread.channel);
      },
      [&](std::int64_t at, const P& pack) {
        pack.store(args.destination,
                   at * args.destination_width + args.destination_offset + thread.channel);
      });
}

}  // namespace

cudaError_t run(const Queue& queue, const core::ColumnCopy& args) {
  // A pack's width is a power of two, so it divides all of these if it divides their union.
  const std::int64_t run = args.columns | args.source_width | args.source_offset |
                           args.destination_width | args.destination_offset;
  return with_pack(queue, run, [&]<typename P>(P) {
    return for_each_span<P>(queue, {args.positions, args.columns}, [&](const Columns& columns) {
      return launch(copy_columns_kernel<P>, columns.grid, kBlockThreads, queue.stream, columns,
                    args);
    });
  });
}

}  // namespace millrace::cuda::kernels
