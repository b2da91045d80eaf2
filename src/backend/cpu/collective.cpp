#include "backend/cpu/collective.hpp"

#include <cstring>

#include "backend/cpu/stream.hpp"
#include "kernels/cpu/kernels.hpp"

namespace millrace::cpu {
namespace {

/// Exchanges the share from `begin` to `end`, which belongs to rank `owner`.
void exchange_share(core::Exchange exchange, std::span<float* const> buffers, std::int64_t owner,
                    std::int64_t begin, std::int64_t end) {
  if (exchange == core::Exchange::all_reduce) {
    sum_in_place(buffers, begin, end);
  } else if (exchange == core::Exchange::reduce_scatter) {
    sum_into(buffers, buffers[owner], begin, end);
  } else {
    for (float* buffer : buffers) {
      if (buffer != buffers[owner]) {
        std::memcpy(buffer + begin, buffers[owner] + begin, (end - begin) * sizeof(float));
      }
    }
  }
}

}  // namespace

void rendezvous(const std::vector<Stream*>& streams) {
  std::vector<std::shared_ptr<Marker>> markers;
  markers.reserve(streams.size());
  for (Stream* stream : streams) {
    markers.push_back(stream->mark());
  }
  for (Stream* stream : streams) {
    stream->enqueue([markers] {
      for (const auto& marker : markers) {
        marker->await();
      }
    });
  }
}

void Collective::run(core::Exchange exchange, std::span<const Part> parts, std::int64_t count) {
  const auto ranks = static_cast<int>(ranks_);
  core::check_exchange(exchange, parts.size(), count, ranks, ranks);
  std::vector<Stream*> streams;
  std::vector<float*> buffers;
  for (const Part& part : parts) {
    streams.push_back(&dynamic_cast<Stream&>(*part.stream));
    buffers.push_back(part.data);
  }
  const std::int64_t share = exchange == core::Exchange::all_reduce
                                 ? core::round_up((count + ranks - 1) / ranks, 16)  // Cache lines.
                                 : count / ranks;
  rendezvous(streams);
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    streams[rank]->enqueue([=] {
      exchange_share(exchange, buffers, rank, rank * share, std::min(count, (rank + 1) * share));
    });
  }
  rendezvous(streams);
}

}  // namespace millrace::cpu
