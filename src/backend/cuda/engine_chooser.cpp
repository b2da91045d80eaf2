#include "backend/cuda/engine_chooser.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "support/text.hpp"

namespace millrace::cuda {
namespace {

Descriptor engine_in(const Descriptor& configuration) {
  return configuration.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
      .at(0);
}

bool is_plain(const Descriptor& engine) {
  const auto behaviour = engine.values<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                                   CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  const auto notes = engine.values<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                                CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  return std::ranges::count(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) +
             std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_FFT) ==
         0;
}

}  // namespace

std::string Engine::name() const {
  std::map<int, std::int64_t> knobs;
  for (const Descriptor& knob :
       configuration.children(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                              CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS)) {
    knobs[knob.value<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)] =
        knob.value<std::int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  std::string text = fmt::format(
      "eng{}", engine_in(configuration).value<std::int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  for (const auto& [type, value] : knobs) {
    text += fmt::format(" k{}={}", type, value);
  }
  return text;
}

bool is_acceptable(const std::vector<cudnnBackendNumericalNote_t>& notes, Precision precision) {
  return std::none_of(notes.begin(), notes.end(), [&](cudnnBackendNumericalNote_t note) {
    // On float data, tensor cores mean TF32.
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && precision == Precision::fp32);
  });
}

EngineChooser::EngineChooser(const Context& context, WarningHandler on_warning)
    : context_(context),
      on_warning_(std::move(on_warning)),
      handle_(context.create<cudnnHandle_t>("cudnnCreate", cudnnCreate, cudnnDestroy)) {}

std::vector<Engine> EngineChooser::candidates(
    const ConvProblem& problem, int limit, const std::function<void(const Engine&)>& check) const {
  const Context::Scope scope(context_);
  const Descriptor graph = make_conv_graph(problem, handle_.get(), context_.ordinal());
  std::vector<Engine> engines;
  std::optional<std::int64_t> least_workspace;
  std::string failure;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& configuration : suggest(graph, mode)) {
      try {
        if (problem.epilogue.bias && !is_plain(engine_in(configuration))) {
          continue;  // Compiling would take seconds, and two calls can do the same.
        }
        // With a real device, planning loads the engine's code, and may compile it first.
        std::optional<Engine> engine = build(configuration, problem.precision);
        if (engine && engine->workspace_bytes > problem.workspace_bytes) {
          least_workspace = std::min(engine->workspace_bytes, least_workspace.value_or(INT64_MAX));
        } else if (engine) {
          if (check) {
            check(*engine);
          }
          engine->from_fallback = mode == CUDNN_HEUR_MODE_FALLBACK;
          engines.push_back(std::move(*engine));
        }
      } catch (const DeviceError& error) {
        failure = failure.empty() ? error.what() : failure;
      }
      if (std::ssize(engines) == limit) {
        break;
      }
    }
    if (!engines.empty()) {
      if (!failure.empty() && on_warning_) {
        on_warning_(
            fmt::format("an engine for the {} is passed over: {}", name_of(problem), failure));
      }
      return engines;
    }
  }
  if (!failure.empty()) {
    support::fail<DeviceError>("no engine works for the {}: {}", name_of(problem), failure);
  }
  if (least_workspace) {
    support::fail(
        "on cuda:{}, cuDNN needs {} of workspace for the {}, and has {}; raise the workspace or "
        "use smaller micro-batches",
        context_.ordinal(), support::format_bytes(*least_workspace), name_of(problem),
        support::format_bytes(problem.workspace_bytes));
  }
  support::fail(
      "on cuda:{}, cuDNN has no deterministic engine for the {}; change the layer's shape or the "
      "precision",
      context_.ordinal(), name_of(problem));
}

std::vector<Engine> EngineChooser::one_of_each(const ConvProblem& problem) const {
  const Context::Scope scope(context_);
  const Descriptor graph = make_conv_graph(problem, handle_.get(), context_.ordinal());
  std::vector<Engine> engines;
  std::set<std::int64_t> taken;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& configuration : suggest(graph, mode)) {
      const Descriptor kind = engine_in(configuration);
      const auto number = kind.value<std::int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
      if (taken.contains(number) || !is_plain(kind)) {
        continue;
      }
      std::optional<Engine> engine = build(configuration, problem.precision);
      if (engine && engine->workspace_bytes <= problem.workspace_bytes) {
        taken.insert(number);
        engines.push_back(std::move(*engine));
      }
    }
  }
  return engines;
}

std::vector<Descriptor> EngineChooser::suggest(const Descriptor& graph,
                                               cudnnBackendHeurMode_t mode) const {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, context_.ordinal());
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
  if (heuristics.try_finalize() != CUDNN_STATUS_SUCCESS) {
    return {};
  }
  return heuristics.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                             heuristics.count(CUDNN_ATTR_ENGINEHEUR_RESULTS));
}

std::optional<Engine> EngineChooser::build(const Descriptor& configuration,
                                           Precision precision) const {
  auto notes = engine_in(configuration)
                   .values<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                        CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  if (!is_acceptable(notes, precision)) {
    return std::nullopt;
  }
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, context_.ordinal());
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle_.get());
  // The lists hold engines that turn out not to support the problem.
  if (plan.try_finalize() != CUDNN_STATUS_SUCCESS) {
    return std::nullopt;
  }
  return Engine{
      .plan = plan,
      .configuration = configuration,
      .workspace_bytes = plan.value<std::int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE),
      .notes = std::move(notes)};
}

}  // namespace millrace::cuda
