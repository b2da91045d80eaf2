#include "train/batch_ring.hpp"

#include "runtime/executor.hpp"

namespace millrace::training {

// With as many blocks as an executor has runs in flight, a free block means that every trainer can
// take a step without waiting. So the host never waits for one while another could be fed.
BatchRing::BatchRing(const nn::Network& network, std::int64_t rows, Devices devices)
    : devices_(std::move(devices)), blocks_(runtime::kRunsInFlight) {
  for (Block& block : blocks_) {
    for (const nn::Node& node : network.nodes) {
      if (node.is_field() && !node.derived) {
        block.memory[node.name] = devices_.entries()[0]->allocate_pinned(
            rows * element_count(node.field.shape) * size_of(node.field.dtype));
      }
    }
  }
}

Batch BatchRing::stage(const Batch& batch) {
  const std::size_t oldest = (latest_ + 1) % blocks_.size();
  Block& block = blocks_[oldest];
  for (const StepResult& reader : block.readers) {
    static_cast<void>(reader.loss());
  }
  block.readers.clear();
  Batch staged;
  std::vector<runtime::ParallelCopy::Part> parts;
  for (const auto& [name, memory] : block.memory) {
    TensorView& view = staged[name] = batch.at(name);
    if (view.residence == Residence::host) {
      parts.push_back({memory.get(), static_cast<const std::byte*>(view.data), view.bytes()});
      view = {memory.get(), view.dtype, view.shape, Residence::pinned};
    }
  }
  const runtime::ParallelCopy copy(parts, devices_.spare_cores());
  latest_ = oldest;
  return staged;
}

}  // namespace millrace::training
