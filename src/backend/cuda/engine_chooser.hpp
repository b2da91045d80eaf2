#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <millrace/device.hpp>

#include "backend/cuda/context.hpp"
#include "backend/cuda/conv_graph.hpp"

namespace millrace::cuda {

/// One of cuDNN's ways to run a convolution pass, ready to execute.
struct Engine {
  Descriptor plan;
  Descriptor configuration;
  std::int64_t workspace_bytes = 0;
  std::vector<cudnnBackendNumericalNote_t> notes;
  bool from_fallback = false;

  /// Its number and knobs, such as "eng23 k2=1 k13=0". Stable within one version of cuDNN.
  [[nodiscard]] std::string name() const;
};

/// Whether an engine with these notes repeats its results and computes in the given precision.
bool is_acceptable(const std::vector<cudnnBackendNumericalNote_t>& notes, Precision precision);

/// Asks cuDNN for engines on one GPU. It outlives them, since they were planned with its handle.
class EngineChooser {
 public:
  explicit EngineChooser(const Context& context, WarningHandler on_warning = {});

  /// Between one and `limit` acceptable engines that fit the workspace, best guess first. They come
  /// from cuDNN's heuristics or, if none of those will do, from its fallback list. Throws
  /// InvalidArgument if there is none. An engine that fails to load, or for which `check` throws
  /// DeviceError, is passed over with a warning. That error is thrown only if no other is left.
  [[nodiscard]] std::vector<Engine> candidates(
      const ConvProblem& problem, int limit,
      const std::function<void(const Engine&)>& check = {}) const;

  /// Every acceptable engine that fits the workspace, each with its best knobs. Left out are those
  /// that take seconds to compile, and those that use FFTs, whose rounding errors follow other
  /// bounds.
  [[nodiscard]] std::vector<Engine> one_of_each(const ConvProblem& problem) const;

 private:
  [[nodiscard]] std::vector<Descriptor> suggest(const Descriptor& graph,
                                                cudnnBackendHeurMode_t mode) const;
  [[nodiscard]] std::optional<Engine> build(const Descriptor& configuration,
                                            Precision precision) const;

  Context context_;
  WarningHandler on_warning_;
  Owned<cudnnHandle_t> handle_;
};

}  // namespace millrace::cuda
