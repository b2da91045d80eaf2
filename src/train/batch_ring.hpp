#pragma once

#include <millrace/trainer.hpp>

#include "core/device.hpp"
#include "nn/network.hpp"

namespace millrace::training {

/// Pinned copies of the latest batches, each read by the uploads of several trainers. Those are
/// destroyed first.
class BatchRing {
 public:
  BatchRing(const nn::Network& network, std::int64_t rows, Devices devices);

  /// Waits for the steps that read the oldest block, and throws what they failed with. Then copies
  /// a checked batch's plain host memory there, and returns a batch that has none.
  Batch stage(const Batch& batch);
  /// Keeps the latest copy until this step has ended.
  void hold_for(const StepResult& step) { blocks_[latest_].readers.push_back(step); }

 private:
  struct Block {
    std::map<std::string, core::Memory> memory;
    std::vector<StepResult> readers;
  };

  Devices devices_;
  std::vector<Block> blocks_;
  std::size_t latest_ = 0;
};

}  // namespace millrace::training
