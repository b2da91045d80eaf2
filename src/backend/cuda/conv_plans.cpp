#include "backend/cuda/conv_plans.hpp"

#include <algorithm>
#include <limits>

#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr int kTunedCandidates = 10;
constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();
/// A multiple of this many rows keeps the next piece aligned, whatever the size of a row.
constexpr std::int64_t kPieceRows = 8;
/// Output pixels enough for two tiles of 128 on each multiprocessor of a large GPU.
constexpr std::int64_t kLeastPiecePixels = 32768;

/// Tries a likely choice, which saves planning others. If it fails, the search will say why.
bool passes(EngineTrial& trial, const Engine& engine) {
  try {
    trial.check(engine);
    return true;
  } catch (const DeviceError&) {
    return false;
  }
}

}  // namespace

ConvPlans::ConvPlans(CudaDevice& device)
    : device_(device),
      chooser_(device.context(), [&device](const std::string& text) { device.warn(text); }) {}

ConvPlans::~ConvPlans() {
  // A plan may hold a loaded kernel.
  const Context::Scope scope(device_.context(), std::nothrow);
  engines_.clear();
  favourites_.clear();
  one_of_each_.clear();
}

const Engine& ConvPlans::choose(const ConvProblem& problem, const TrialSite& site,
                                const core::OpsOptions& options) {
  const std::tuple key{name_of(problem), problem.workspace_bytes, options.autotune};
  if (const auto known = engines_.find(key); known != engines_.end()) {
    return known->second;
  }
  const Context::Scope scope(device_.context());
  EngineTrial trial(device_, problem, site);
  Engine engine = options.autotune ? tune(problem, trial, options.autotune_cache)
                                   : first_that_works(problem, trial);
  return engines_.emplace(key, std::move(engine)).first->second;
}

const Engine& ConvPlans::favourite(ConvProblem problem) {
  problem.workspace_bytes = kUnlimited;
  if (const auto known = favourites_.find(name_of(problem)); known != favourites_.end()) {
    return known->second;
  }
  const Context::Scope scope(device_.context());
  return favourites_.emplace(name_of(problem), chooser_.candidates(problem, 1)[0]).first->second;
}

const std::vector<Engine>& ConvPlans::one_of_each(const ConvProblem& problem,
                                                  const TrialSite& site) {
  const auto [entry, is_new] =
      one_of_each_.try_emplace({name_of(problem), problem.workspace_bytes});
  if (is_new) {
    const Context::Scope scope(device_.context());
    const EngineTrial trial(device_, problem, site);
    entry->second = chooser_.one_of_each(problem);
    std::erase_if(entry->second, [&](const Engine& engine) { return trial.is_declined(engine); });
  }
  return entry->second;
}

std::int64_t ConvPlans::rows_at_once(const ConvProblem& problem) {
  ConvProblem piece = problem;
  std::int64_t& rows = piece.shape.input.rows;
  while (favourite(piece).workspace_bytes > problem.workspace_bytes) {
    const std::int64_t before = rows;
    rows = core::round_up((rows + 1) / 2, kPieceRows);
    if (rows >= before || piece.shape.output().pixels() < kLeastPiecePixels) {
      return problem.shape.input.rows;
    }
  }
  return rows;
}

Engine ConvPlans::first_that_works(const ConvProblem& problem, EngineTrial& trial) {
  const Engine& first = favourite(problem);
  if (first.workspace_bytes <= problem.workspace_bytes && passes(trial, first)) {
    return first;
  }
  return chooser_.candidates(problem, 1, [&](const Engine& engine) { trial.check(engine); })[0];
}

Engine ConvPlans::tune(const ConvProblem& problem, EngineTrial& trial,
                       const std::string& cache_path) {
  AutotuneCache& cache = device_.choices(cache_path);
  const Gpu& gpu = device_.gpu();
  const std::string key = fmt::format("{} with {} multiprocessors; cuDNN {}; workspace {}; {}",
                                      gpu.info.description, gpu.multiprocessors, cudnnGetVersion(),
                                      problem.workspace_bytes, name_of(problem));
  // The file only picks among the candidates, so it cannot bring in an unacceptable engine.
  if (const std::optional<std::string> cached = cache.find(key)) {
    for (const Engine& engine : chooser_.candidates(problem, kTunedCandidates)) {
      if (engine.name() == *cached && passes(trial, engine)) {
        return engine;
      }
    }
  }
  const std::vector<Engine> engines = chooser_.candidates(
      problem, kTunedCandidates, [&](const Engine& engine) { trial.check(engine); });
  const Engine& winner = trial.fastest(engines);
  cache.store(key, winner.name());
  return winner;
}

}  // namespace millrace::cuda
