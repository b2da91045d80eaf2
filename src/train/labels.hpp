#pragma once

// What the host works out from a batch's labels.

#include <cstring>
#include <functional>
#include <map>
#include <optional>

#include <millrace/processes.hpp>
#include <millrace/trainer.hpp>

#include "runtime/executor.hpp"

namespace millrace::training {

/// The label that a loss leaves out, if it has one.
std::optional<std::int64_t> ignored_label(const nn::Node& loss);

/// Whether a loss has an ignored label, so that the processes count together before each step.
bool ignores_labels(const nn::Network& network);

/// Calls `use` with the labels that a loss reads from a checked batch, in host memory. Waits if
/// they lie on a GPU. It does nothing in a process whose stages do not read them.
void with_labels(runtime::Executor& executor, const Batch& batch, const nn::Node& loss,
                 const std::function<void(const TensorView&)>& use);

/// Entry `index` of int64 labels on the host, which need not be aligned.
inline std::int64_t label_at(const TensorView& labels, std::int64_t index) {
  std::int64_t label = 0;
  std::memcpy(&label, static_cast<const std::byte*>(labels.data) + index * sizeof(label),
              sizeof(label));
  return label;
}

/// A checked batch, with the row scales of the losses that ignore labels. Such a loss's kernel
/// takes the mean over all positions, so its scale is all the batch's labels over those that count.
class CountedBatch {
 public:
  /// `processes` share the batch. It is joint if a loss ignores labels. `batch` must outlive it.
  CountedBatch(runtime::Executor& executor, const Batch& batch, const Processes& processes = {});

  [[nodiscard]] const Batch& batch() const { return scales_.empty() ? given_ : extended_; }
  /// How many labels each of those losses leaves out, in all processes.
  [[nodiscard]] const std::map<int, std::int64_t>& ignored() const { return ignored_; }

 private:
  const Batch& given_;
  Batch extended_;
  TensorMap scales_;
  std::map<int, std::int64_t> ignored_;
};

/// Evaluation::correct_in_top5. `labels` are those of each loss that has any, by its node.
std::optional<std::int64_t> count_top5(const nn::Network& network,
                                       const std::map<int, TensorView>& labels,
                                       const TensorMap& outputs);

}  // namespace millrace::training
