#pragma once

#include <map>
#include <string>
#include <tuple>

#include "backend/cuda/engine_trial.hpp"

namespace millrace::cuda {

/// The engines chosen on one GPU. Equal problems share one.
class ConvPlans {
 public:
  explicit ConvPlans(CudaDevice& device);
  ConvPlans(const ConvPlans&) = delete;
  ConvPlans& operator=(const ConvPlans&) = delete;
  ~ConvPlans();

  /// The heuristics' first choice among the engines that pass the check or, if the options ask for
  /// autotuning, the fastest of those. Valid while this object lives.
  [[nodiscard]] const Engine& choose(const ConvProblem& problem, const TrialSite& site,
                                     const core::OpsOptions& options);
  /// The heuristics' first choice if the workspace had no limit. It has not been checked.
  [[nodiscard]] const Engine& favourite(ConvProblem problem);

  /// Those of EngineChooser::one_of_each that cuDNN agrees to execute, whether right or wrong.
  [[nodiscard]] const std::vector<Engine>& one_of_each(const ConvProblem& problem,
                                                       const TrialSite& site);

  /// How many rows to convolve in one call: all, unless the heuristics' first choice fits the
  /// workspace only for fewer, and those still fill the GPU. The engines that need no workspace
  /// tend to be the ones without tensor cores.
  [[nodiscard]] std::int64_t rows_at_once(const ConvProblem& problem);

 private:
  Engine first_that_works(const ConvProblem& problem, EngineTrial& trial);
  Engine tune(const ConvProblem& problem, EngineTrial& trial, const std::string& cache_path);

  CudaDevice& device_;
  EngineChooser chooser_;
  /// Keyed by the problem's name, the workspace's limit and whether the choice was timed.
  std::map<std::tuple<std::string, std::int64_t, bool>, Engine> engines_;
  std::map<std::string, Engine> favourites_;
  std::map<std::pair<std::string, std::int64_t>, std::vector<Engine>> one_of_each_;
};

}  // namespace millrace::cuda
