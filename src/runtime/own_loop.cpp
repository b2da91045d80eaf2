// What a Trainer offers to a caller with an optimizer or streams of its own.

#include <algorithm>

#include "nn/optimizer.hpp"
#include "nn/state.hpp"
#include "runtime/engine.hpp"
#include "support/text.hpp"

namespace millrace {
namespace runtime {
namespace {

ParameterView parameter_view(const Machine& machine, int replica, int index, std::size_t which) {
  const planning::Program& program = machine.program();
  const nn::Node& node = program.network.nodes[index];
  const nn::StateSpec& spec = node.signature().parameters[which];
  const planning::StageLayout& stage = program.stages[program.graph.stage_of[index]];
  const int device = program.device_of(replica, program.graph.stage_of[index]);
  const std::int64_t offset = program.nodes[index].parameters[which];
  const bool has_gradients =
      stage.gradients != planning::kNone && node.groups[which] != nn::kFrozen && !program.sharded();
  return {
      .name = nn::state_name(node, spec),
      .replica = replica,
      .device = device - machine.portion().first_device,
      .gpu = machine.device(device).info().gpu,
      .shape = spec.shape,
      .strides = spec.strides,
      .extent = spec.stored,
      .values = machine.at<float>(device, stage.weights) + offset,
      .gradients = has_gradients ? machine.at<float>(device, stage.gradients) + offset : nullptr};
}

void require_gpus(const Machine& machine, const char* call) {
  if (machine.first_device().info().gpu < 0) {
    support::fail(
        "{} orders GPUs, but this trainer runs on the CPU; wait on the host instead, with "
        "Trainer::synchronize or cudaEventSynchronize",
        call);
  }
}

}  // namespace

void Engine::set_learning_rate(double lr) {
  Optimizer changed = optimizer_;
  std::visit([&](auto& settings) { settings.lr = lr; }, changed);
  nn::require_valid(changed, options_.rate_schedule);
  optimizer_ = changed;
  if (accumulated_.outcome) {
    accumulated_.outcome->learning_rate =
        nn::learning_rate(optimizer_, options_.rate_schedule, steps_ + 1);
  }
}

double Engine::gradient_scale() {
  require_gradients("gradient_scale");
  reduce();
  double scale = 1 / static_cast<double>(accumulated_.rows);
  if (accumulated_.max_norm > 0) {
    const double norm = StepResult(accumulated_.outcome).gradient_norm().value_or(0);
    scale *= std::min(1.0, accumulated_.max_norm / (norm + 1e-6));
  }
  return scale;
}

// This is no segment of the program, so it first joins each device's streams. Whatever touches the
// weights or the gradients later follows a command on the compute stream.
void Engine::commit_parameters() {
  Dispatcher dispatcher(machine_, nn::kind_of(optimizer_), state_count(optimizer_));
  executor_.enqueue([&] {
    machine_.join_streams();
    for (int replica = machine_.portion().first_replica; replica < machine_.portion().end_replica;
         ++replica) {
      for (int stage = 0; stage < program_.graph.stages(); ++stage) {
        const int stream =
            planning::stream_of(program_.device_of(replica, stage), planning::Lane::compute);
        dispatcher.enqueue(
            planning::SegmentKind::update,
            {.kind = planning::CommandKind::refresh, .stream = stream, .stage = stage});
      }
    }
  });
  steps_ += accumulated_.rows > 0 ? 1 : 0;
  accumulated_ = {};
}

}  // namespace runtime

void StepResult::wait_for_batch() const {
  if (outcome_->pending > 0) {
    outcome_->executor->after_uploads(outcome_->batch_ticket,
                                      [](core::Event& event) { event.synchronize(); });
  } else if (outcome_->failure) {
    std::rethrow_exception(outcome_->failure);
  }
}

void StepResult::wait_for_batch(CUstream_st* stream) const {
  if (outcome_->pending <= 0) {
    wait_for_batch();
    return;
  }
  runtime::require_gpus(outcome_->executor->machine(), "wait_for_batch with a stream");
  outcome_->executor->after_uploads(outcome_->batch_ticket,
                                    [&](core::Event& event) { event.hold(stream); });
}

void Trainer::set_learning_rate(double lr) {
  engine_->set_learning_rate(lr);
}

std::vector<ParameterView> Trainer::parameters() {
  const runtime::Machine& machine = engine_->machine();
  std::vector<ParameterView> views;
  for (int replica = machine.portion().first_replica; replica < machine.portion().end_replica;
       ++replica) {
    for (const int index : machine.program().graph.groups) {
      for (std::size_t i = 0; i < machine.program().nodes[index].parameters.size(); ++i) {
        views.push_back(runtime::parameter_view(machine, replica, index, i));
      }
    }
  }
  return views;
}

double Trainer::gradient_scale() {
  return engine_->gradient_scale();
}

void Trainer::commit_parameters() {
  engine_->commit_parameters();
}

void Trainer::run_before(CUstream_st* stream) {
  runtime::require_gpus(engine_->machine(), "run_before");
  engine_->executor().enqueue([&] { engine_->machine().hold(stream); });
}

void Trainer::run_after(CUevent_st* event) {
  runtime::require_gpus(engine_->machine(), "run_after");
  if (event == nullptr) {
    support::fail("run_after was given no event; create one, and record it on your stream");
  }
  engine_->executor().enqueue([&] { engine_->machine().wait_for(event); });
}

}  // namespace millrace
